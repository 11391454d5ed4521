"""The report tells compiling from loading numba's cache, and both from numba's start-up."""

import re

import pytest

import kprof
from kprof.common.compiled_code import NUMBA_STARTUP
from kprof.common.devices import SERIAL
from kprof.core.backend import engine
from kprof.report.canvas import Canvas
from kprof.report.hot_lines import shares_sentence
from kprof.report.html.inline import fragment
from kprof.report.text.summary import draw_report
from kprof.tracefile import layout as fmt
from support.forged_compilations import CompilingFile
from support.helpers import MS, recorded
from support.sampled_summary import with_samples


def run_with(clock, **flags_by_function):
    """Return the summary of numba's start-up, and then a first call of each function."""

    def compile_span(name, file, line, ms, flags):
        span = engine.Span(fmt.COMPILE, name, 0, file, line)
        span.__enter__()
        clock.advance(ms)
        span._exit_with_flags(flags)

    with recorded() as result:
        compile_span(NUMBA_STARTUP, "", 0, 150, fmt.END_CONTINUED)
        for line, (name, flags) in enumerate(flags_by_function.items(), 1):
            with engine.Span(fmt.FOR, name, SERIAL, "kernels.py", line):
                compile_span(name, "kernels.py", line, 20 * line, flags)
                clock.advance(5)
    result.row(NUMBA_STARTUP, "compile")["cpu_ns"] = 150 * MS
    return with_samples(result.data)


def report(summary):
    return draw_report(summary, Canvas(120), full=True).plain()


def test_each_has_a_line_of_its_own_and_a_kernels_note_says_which_it_did(clock):
    text = report(run_with(clock, loaded=fmt.END_CACHED, fresh=0))
    parts = re.findall(r"^(\([a-z -]+\)) +(\d*) +([\d.]+ ms)", text, re.M)
    assert parts == [
        ("(compilation)", "1", "40.0 ms"),
        ("(loading from cache)", "1", "20.0 ms"),
        ("(numba start-up)", "", "150 ms"),
    ]
    assert "kernels.py:1\n  its times leave out 20.0 ms of loading from the cache\n" in text
    assert "kernels.py:2\n  its times leave out 40.0 ms of compiling\n" in text


def test_the_table_of_compilations_leaves_out_the_start_up(clock):
    summary = run_with(clock, fresh=0)
    for view in (draw_report(summary, Canvas(120), top=5).plain(), fragment(summary)):
        assert "compiling fresh" in view and view.count(NUMBA_STARTUP) == 1


@pytest.mark.parametrize(
    ("functions", "words"),
    [
        ({"fresh": 0}, "the compiler"),
        ({"loaded": fmt.END_CACHED}, "loading numba's cache"),
        ({"fresh": 0, "loaded": fmt.END_CACHED}, "the compiler and numba's cache"),
    ],
)
def test_the_shares_of_the_samples_say_the_same(functions, words, clock):
    sentence = shares_sentence(run_with(clock, **functions))
    assert sentence.endswith(f"starting numba 7.5%, {words} 2.5%.")


def test_a_control_character_in_a_type_is_escaped_in_the_notebooks_notes():
    file = CompilingFile("t")
    for types in ("int64", "Literal[str](<b>\x1b)"):
        file.call("total", file.compile("total", types))
    file.end()
    html = kprof.load("t").summary()._repr_html_()
    assert "\x1b" not in html and "Literal[str](&lt;b&gt;\\x1b): 1 call" in html
