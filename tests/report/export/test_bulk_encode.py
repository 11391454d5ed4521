"""Encoding columns of numbers as JSON decimals and as protobuf varints."""

import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from kprof.report.export import bulk_encode


@given(st.lists(st.integers(0, 62).flatmap(lambda n: st.integers(0, 1 << n)), min_size=1))
def test_numbers_of_any_size_are_encoded_exactly(numbers):
    column = np.array(numbers)
    assert [json.loads(bytes(row)) for row in bulk_encode.decimals(column)] == numbers
    micros = [bytes(row).decode().strip() for row in bulk_encode.decimals(column, 3)]
    assert micros == [f"{number // 1000}.{number % 1000:03}" for number in numbers]
    # Wrap each varint as the timestamp of a TracePacket, for protobuf itself to decode.
    packets = (b"\x0a%c\x40%s" % (len(row) + 1, bytes(row)) for row in bulk_encode.varints(column))
    assert [packet.timestamp for packet in Trace.FromString(b"".join(packets)).packet] == numbers
