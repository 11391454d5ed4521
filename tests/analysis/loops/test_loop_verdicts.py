"""Whether a sampled loop is vector or scalar code, why, and how the views show that."""

import functools
import random
import struct
import sys

import pytest

import kprof
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.symbols.object_file import ObjectFile
from kprof.report import loop_verdicts
from support import loop_kernels
from support.forged_loops import Kernel, computing
from support.forged_samples import SAMPLE_NS, SampledFile, native, own

# tests/slow/test_loop_verdicts_from_samples.py runs every kernel, for several processors.
KERNELS = (
    *("scale", "scale_float32", "dot_with_fastmath", "integer_total", "total", "numpy_sum"),
    *("potential", "matrix_times_vector", "smooth", "largest", "histogram", "exponential"),
)


@functools.cache
def kernel(name):
    return Kernel(loop_kernels.__file__, getattr(loop_kernels, name), *loop_kernels.CALLS[name])


@pytest.mark.parametrize("name", KERNELS)
def test_a_loop_gets_the_verdict_and_the_reasons_in_its_comment(name, tmp_path):
    (loop,) = kernel(name).summary(tmp_path)["compiled_loops"]
    assert (loop["file"], loop["function"]) == (loop_kernels.__file__, name)
    assert (loop["vector"], loop["reasons"]) == loop_kernels.expected_verdicts()[loop["line"]]
    assert (loop["samples"], loop["self_ns"]) == (400, 400 * SAMPLE_NS)
    assert loop["vector_ns"] == (loop["self_ns"] if loop["vector"] else 0)
    assert loop["vector_bits"] in ((128, 256, 512) if loop["vector"] else (None,))
    assert loop["callee"] == ("exp" if name == "exponential" else None)


def test_a_vectorised_loop_is_scalar_if_its_scalar_version_ran(tmp_path):
    scale = kernel("scale")
    (loop,) = scale.summary(tmp_path, computing(scale.scalar_loops[0]))["compiled_loops"]
    assert (loop["vector"], loop["reasons"]) == (False, ["overlap"])


def test_the_remainder_of_a_vector_sum_does_not_blame_fastmath(tmp_path):
    dot = kernel("dot_with_fastmath")
    (loop,) = dot.summary(tmp_path, computing(dot.scalar_loops[-1]))["compiled_loops"]
    assert (loop["vector"], loop["reasons"]) == (False, ["short-loop"])


@pytest.mark.parametrize(
    ("vector_parts", "text"), [(3, "but 25% of its time"), (1, "(25% vector)")]
)
def test_the_versions_of_a_loop_are_one_entry_with_the_majority(tmp_path, vector_parts, text):
    scale = kernel("scale")
    offsets = [scale.main_loop[0].offset] * vector_parts
    offsets += [scale.scalar_loops[0][0].offset] * (4 - vector_parts)
    (loop,) = scale.summary(tmp_path, offsets)["compiled_loops"]
    assert (loop["vector"], loop["vector_ns"]) == (
        vector_parts == 3,
        vector_parts * 100 * SAMPLE_NS,
    )
    assert text in loop_verdicts.verdict_text(loop)


def test_the_loops_of_several_processes_add_up(tmp_path):
    total = kernel("total")
    total.write(tmp_path, computing(total.main_loop), pid=101)
    (loop,) = total.summary(tmp_path)["compiled_loops"]
    assert (loop["samples"], loop["reasons"]) == (800, ["sum"])


@pytest.mark.parametrize(("library", "count"), [("libm.so.6", 1), ("libopenblas.so.0", 0)])
def test_time_in_a_library_counts_for_the_calling_loop_only_if_it_is_math(tmp_path, library, count):
    exponential, file = kernel("exponential"), SampledFile(tmp_path)
    call = next(each for each in exponential.main_loop if each.mnemonic == "call")
    caller = file.compiled(exponential.data, call.offset + call.size - 1)
    callee = native("exp" if count else "dgemm_", f"/usr/lib/{library}")
    file.sample([own("<module>", 1)], [caller, callee], count=50)
    file.end()
    loops = kprof.load(tmp_path).summary().to_dict()["compiled_loops"]
    assert [(loop["samples"], loop["callee"]) for loop in loops] == [(50, "exp")] * count


def test_a_function_without_line_tables_still_gets_its_verdict(tmp_path, run_main):
    total = kernel("total")
    (loop,) = total.summary(tmp_path, data=total.as_cached())["compiled_loops"]
    assert (loop["function"], loop["line"], loop["reasons"]) == ("total", None, ["sum"])
    assert "100.0%  scalar loop: its sum may not be reordered" in run_main("lines", tmp_path).stdout


def test_code_for_another_processor_gets_no_verdict(tmp_path):
    total = kernel("total")
    for_arm = total.data[:18] + struct.pack("<H", 183) + total.data[20:]
    summary = total.summary(tmp_path, data=for_arm)
    assert summary["lines"] and not summary["compiled_loops"]


@pytest.mark.parametrize("seed", range(12))
def test_damaged_machine_code_does_not_stop_the_report(tmp_path, seed):
    original, generator = kernel("potential"), random.Random(seed)
    code = ObjectFile(original.data).code
    start, data = original.data.index(code), bytearray(original.data)
    for instruction in generator.sample(original.main_loop, 3):
        data[start + instruction.offset + instruction.size - 1] = generator.randrange(256)
    assert original.summary(tmp_path, data=bytes(data))["sampling"]["samples"] == 400


def test_the_disassembler_is_loaded_only_for_hot_compiled_code(tmp_path, monkeypatch):
    data, file = kernel("total").data, SampledFile(tmp_path)
    file.sample([own("<module>", 1)], count=200)
    file.sample([own("<module>", 1)], [file.compiled(data, kernel("total").main_loop[0].offset)])
    file.end()
    monkeypatch.setitem(sys.modules, "capstone", None)  # so that importing it fails
    assert kprof.load(tmp_path).summary().to_dict()["compiled_loops"] == []


def test_annotated_source_has_the_verdict_under_the_loop(tmp_path, run_main):
    kernel("smooth").summary(tmp_path)
    for command in (["lines"], ["report", "--source"]):
        text = " ".join(run_main(*command, tmp_path).stdout.split())
        verdict = "scalar loop: each iteration needs the result of the one before"
        assert f"for i in range(a.size): # scalar: recurrence {verdict}" in text


def test_the_hottest_lines_say_what_kind_of_loop_they_are_in(tmp_path, run_main):
    kernel("scale").summary(tmp_path)
    assert "out[i] = 2 * a[i] + 1 vector loop" in " ".join(
        run_main("report", tmp_path).stdout.split()
    )


def test_every_reason_has_words():
    assert loop_verdicts._REASONS.keys() == {each.value for each in Obstacle}
