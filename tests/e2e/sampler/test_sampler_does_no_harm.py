"""The line sampler never changes a program. The programs are in support/sampler_programs.py.

Each program checks its own behaviour, and must end normally and print nothing.
"""

import pytest

from kprof.tracefile import layout as fmt
from support.native_build import sampler_library
from support.raw_samples import needs_sampler, sample_program

pytestmark = needs_sampler

#: The default rate uses CPU timers, and the highest uses perf events where they are allowed.
at_both_rates = pytest.mark.parametrize("rate", [250, pytest.param(10_000, marks=pytest.mark.slow)])


def timer_still_fires(sampled):
    """Only the signal handler finds native frames, so they show that the timer ran to the end."""
    return any(sample.libraries for sample in sampled.running("last_work"))


@at_both_rates
@pytest.mark.parametrize(
    "program",
    [
        "forks",
        "forks_with_callbacks",
        "forks_from_a_thread",
        "forks_and_then_blocks_in_c",
        "daemonises",
    ],
)
def test_a_fork_gives_no_warning_and_both_processes_are_sampled(program, rate):
    def both_are_sampled(sampled):
        return timer_still_fires(sampled) and sampled.running("child_work")

    sampled = sample_program(program, both_are_sampled, rate=rate)
    assert sampled.running("child_work")[0].process != sampled.running("last_work")[0].process


@at_both_rates
@pytest.mark.parametrize(
    "program",
    [
        "uses_preexec_fn",
        "execs",
        "forks_while_the_loader_needs_the_gil",
        "profiles_itself",
        "resets_every_signal",
        "resets_every_signal_in_c",
        "waits_for_every_signal",
        "makes_system_calls",
        "uses_small_stacks",
        "closes_every_descriptor",
        "exits_at_once",
        "leaves_daemon_threads",
        "restarts",
        pytest.param("starts_short_threads", marks=pytest.mark.slow),
        pytest.param("keeps_many_threads", marks=pytest.mark.slow),
        pytest.param("switches_greenlets", marks=pytest.mark.slow),
    ],
)
def test_a_python_program_runs_as_it_would_unsampled(program, rate):
    sampled = sample_program(program, timer_still_fires, rate=rate)
    assert fmt.SAMPLER_PROBLEM not in sampled.metadata


@pytest.mark.slow
@at_both_rates
@pytest.mark.parametrize(
    "program",
    [
        "throws_exceptions",
        "loads_libraries",
        "polls_in_c",
        "uses_the_smallest_stack",
        "uses_a_signal_stack",
    ],
)
def test_native_code_runs_as_it_would_unsampled(program, rate):
    def library_is_sampled(sampled):
        libraries = {name for sample in sampled.running(program) for name in sample.libraries}
        return libraries & {"libtest.so", "copy1.so"} and timer_still_fires(sampled)

    sampled = sample_program(program, library_is_sampled, rate=rate, arguments=[sampler_library()])
    assert fmt.SAMPLER_PROBLEM not in sampled.metadata


@at_both_rates
def test_a_program_that_handles_the_signal_never_gets_the_samplers(rate):
    sampled = sample_program("handles_every_signal", timer_still_fires, rate=rate)
    assert "handler for SIGURG" in sampled.metadata[fmt.SAMPLER_PROBLEM]


@at_both_rates
def test_a_stack_100_000_deep_keeps_its_innermost_frames(rate):
    def deep_samples(sampled):
        return [sample for sample in sampled.running("descend") if "work" in sample.functions]

    for sample in deep_samples(sample_program("recurses", deep_samples, rate=rate)):
        assert sample.flags & fmt.SAMPLE_TRUNCATED
        assert sample.functions[-1] == "descend"


@pytest.mark.slow
def test_the_sampler_gives_up_rather_than_wait_for_the_dynamic_loader():
    def gave_up(sampled):
        return timer_still_fires(sampled) and fmt.SAMPLER_PROBLEM in sampled.metadata

    sampled = sample_program("forks_while_the_loader_stays_locked", gave_up)
    assert sampled.metadata[fmt.SAMPLER_PROBLEM] == "the dynamic loader stayed locked"
