"""The line sampler's records, before any analysis. The programs are in sampler_programs.py."""

import signal
import time
from pathlib import Path

import pytest

from kprof.tracefile import layout as fmt
from support.native_build import sampler_library
from support.raw_samples import line_of, needs_sampler, read_samples, sample_program

pytestmark = needs_sampler

CLOCK_MONOTONIC_COARSE = 6  # its resolution is the kernel's tick


def on_line(sampled, function, marker):
    """Return the samples whose innermost frame is at this marked line of this function."""
    frame = (function, line_of(marker))
    return [sample for sample in sampled.samples if sample.frames[:1] == (frame,)]


def test_work_and_waiting_go_to_their_lines_and_spans():
    def busy(sampled):
        found = on_line(sampled, "add_up", "the busy line")
        return [one for one in found if "works_and_waits" in one.functions and not one.is_waiting]

    def waiting(sampled):
        found = on_line(sampled, "works_and_waits", "the waiting line")
        return [sample for sample in found if sample.is_waiting]

    sampled = sample_program("works_and_waits", lambda found: busy(found) and waiting(found))

    for sample in busy(sampled):
        assert sample.functions == ["add_up", "repeat", "work", "works_and_waits", "<module>"]
        assert (sample.spans, sample.flags) == (("busy", "outer"), fmt.SAMPLE_MAIN_THREAD)
    assert {(sample.spans, sample.libraries) for sample in waiting(sampled)} == {(("outer",), ())}


def test_a_thread_that_blocks_the_signal_is_sampled_without_native_frames():
    def blocked(sampled):
        found = sampled.running("blocks_every_signal_in_c")
        return [sample for sample in found if "work" in sample.functions]

    def is_sampled_throughout(sampled):
        return blocked(sampled) and any(one.libraries for one in sampled.running("last_work"))

    sampled = sample_program("blocks_every_signal_in_c", is_sampled_throughout)
    assert {sample.libraries for sample in blocked(sampled)} == {()}


def test_lines_survive_sigkill():
    def busy(sampled):
        return on_line(sampled, "add_up", "the busy line")

    sampled = sample_program("is_killed", busy, status=-signal.SIGKILL)
    assert busy(sampled)[0].functions[:4] == ["add_up", "repeat", "work", "last_work"]


def test_freed_code_is_never_named_after_what_took_its_memory():
    program = "frees_its_code"
    sampled = sample_program(program, lambda found: len(found.running(program)) >= 10)
    names = {sample.functions[0].rstrip("0123456789") for sample in sampled.running(program)}
    assert names <= {"short_lived", program}


def test_nothing_is_sampled_during_a_pause():
    sampled = sample_program(
        "pauses", lambda one: one.running("pauses") and one.running("last_work")
    )
    assert not [sample for sample in sampled.samples if "while_paused" in sample.functions]


def test_nested_recordings_each_get_the_samples_of_their_own_time():
    def both_are_sampled(outer):
        inner = read_samples("inner")
        return inner.running("inside") and outer.running("inside") and outer.running("last_work")

    sample_program("nests_and_restarts", both_are_sampled)
    assert not read_samples("inner").running("last_work")


@pytest.mark.slow
def test_a_loop_in_step_with_the_tick_is_reported():
    def is_reported(sampled):
        # A loop that must share its core keeps no pace, so there may be nothing to report.
        had_a_core = float(Path("share-of-a-core").read_text()) > 0.9
        return fmt.SAMPLER_LOCKSTEP in sampled.metadata or not had_a_core

    program = "keeps_in_step_with_the_tick"
    assert sample_program(program, is_reported, arguments=[sampler_library()]).running(program)


@pytest.mark.slow
def test_a_loop_out_of_step_with_the_tick_is_not_reported():
    program, library = "keeps_out_of_step", sampler_library()
    sampled = sample_program(program, lambda found: found.running(program), arguments=[library])
    assert fmt.SAMPLER_LOCKSTEP not in sampled.metadata


@pytest.mark.slow
def test_without_perf_events_a_high_rate_falls_to_the_ticks():
    sampled = sample_program(
        "lacks_perf_events",
        lambda found: found.running("last_work"),
        rate=10_000,
        arguments=[sampler_library()],
    )
    tick_rate = int(1e9 / round(1e9 * time.clock_getres(CLOCK_MONOTONIC_COARSE)))
    assert sampled.metadata[fmt.SAMPLER_RATE] == f"{tick_rate} 10000"


@pytest.mark.slow
def test_without_guarded_reads_the_trace_says_why_it_has_no_samples():
    sampled = sample_program("lacks_guarded_reads", bool, arguments=[sampler_library()])
    assert sampled.metadata[fmt.SAMPLER_PROBLEM] == "this system forbids process_vm_readv"
    assert not sampled.samples
