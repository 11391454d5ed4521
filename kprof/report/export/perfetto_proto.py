"""The parts of Perfetto's protobuf messages that kprof writes, and their encoding.

The protobuf is encoded by hand, because Perfetto's library builds one message at a time, which is
far too slow for millions of spans. The classes below have the field numbers and enum values of the
messages with the same names in perfetto_trace.proto.
"""


class Trace:
    PACKET = 1


class TracePacket:
    TIMESTAMP = 8
    SEQUENCE_ID = 10
    TRACK_EVENT = 11
    INTERNED_DATA = 12
    SEQUENCE_FLAGS = 13
    DEFAULTS = 59
    TRACK_DESCRIPTOR = 60
    PERF_SAMPLE = 66
    # Values of SEQUENCE_FLAGS.
    STATE_CLEARED = 1
    NEEDS_STATE = 2


class TracePacketDefaults:
    PERF_SAMPLE_DEFAULTS = 12


class PerfSampleDefaults:
    TIMEBASE = 1


class Timebase:
    PERIOD = 1
    NAME = 10


class PerfSample:
    PID = 2
    TID = 3
    CALLSTACK_IID = 4
    CPU_MODE = 5
    TIMEBASE_COUNT = 6
    MODE_USER = 2  # a value of CPU_MODE


class TrackEvent:
    CATEGORY_IID = 3
    DEBUG_ANNOTATION = 4
    TYPE = 9
    NAME_IID = 10
    TRACK_UUID = 11
    NAME = 23
    COUNTER_VALUE = 30
    SOURCE_LOCATION_IID = 34
    # Values of TYPE.
    SLICE_BEGIN = 1
    SLICE_END = 2
    INSTANT = 3
    COUNTER = 4


class DebugAnnotation:
    BOOL_VALUE = 2
    INT_VALUE = 4
    STRING_VALUE = 6
    NAME = 10


class TrackDescriptor:
    UUID = 1
    NAME = 2
    PROCESS = 3
    THREAD = 4
    PARENT_UUID = 5
    COUNTER = 8
    CHILD_ORDERING = 11
    SIBLING_ORDER_RANK = 12
    EXPLICIT = 3  # a value of CHILD_ORDERING


class ProcessDescriptor:
    PID = 1
    PROCESS_NAME = 6


class ThreadDescriptor:
    PID = 1
    TID = 2
    THREAD_NAME = 5


class CounterDescriptor:
    UNIT = 3
    SIZE_BYTES = 3  # a value of UNIT


class InternedData:
    EVENT_CATEGORIES = 1
    EVENT_NAMES = 2
    SOURCE_LOCATIONS = 4
    FUNCTION_NAMES = 5
    FRAMES = 6
    CALLSTACKS = 7
    MAPPING_PATHS = 17
    SOURCE_PATHS = 18
    MAPPINGS = 19
    # The fields of an entry in one of those tables.
    IID = 1
    NAME = 2
    FILE_NAME = 2
    LINE_NUMBER = 4


class Mapping:
    PATH_STRING_ID = 7


class Frame:
    FUNCTION_NAME_ID = 2
    MAPPING_ID = 3
    REL_PC = 4
    SOURCE_PATH_IID = 5
    LINE_NUMBER = 6


class Callstack:
    FRAME_ID = 2


_LENGTH_DELIMITED = 2  # protobuf's wire type for strings and messages; that of a varint is 0


def encode_field(number: int, value: int | str | bytes) -> bytes:
    """Return a protobuf field that holds an integer, a string or an encoded message."""
    if isinstance(value, int):
        return varint_tag(number) + _varint(value)
    return field_start(number, value.encode() if isinstance(value, str) else value, 0)


def field_start(number: int, start: bytes, remaining: int) -> bytes:
    """Return the first part of a field whose value is `start` and then `remaining` more bytes."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(start) + remaining) + start


def varint_tag(number: int) -> bytes:
    """Return the bytes that precede the value of the integer field `number`."""
    return _varint(number << 3)


def _varint(number: int) -> bytes:
    result = b""
    while number > 0x7F:
        result += bytes([number & 0x7F | 0x80])
        number >>= 7
    return result + bytes([number])
