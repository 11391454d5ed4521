"""Random programs for `on_span`, and the check that spans add up to the report.

They have the steps of programs.py, and also copies, generators, threads, tasks, compilations that
only wait, and further listeners that start and stop anywhere.
"""

import asyncio
import collections
import functools
import threading

from hypothesis import strategies as st

import kprof
from kprof import events as ev
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt
from support.programs import Player

_names = st.sampled_from(["a", "b", "c", "求解\ud800"])
_single_steps = st.one_of(
    st.tuples(st.just("wait"), st.integers(0, 10**7)),
    st.tuples(st.sampled_from(["push", "fence", "copy", "upload"]), _names),
    st.tuples(st.sampled_from(["start", "stop", "close"]), st.integers(0, 1)),
    st.tuples(st.sampled_from(["pop", "pause", "resume", "resume", "listen", "unlisten"])),
)
_kinds = st.sampled_from(["region", "region", "for", "reduce", "scan", "compile", "compile"])
_styles = st.sampled_from(["with", "call", "raise", "generator", "continued", "thread", "tasks"])
programs = st.recursive(
    st.lists(_single_steps, min_size=1, max_size=4),
    lambda inner: st.lists(
        st.tuples(_kinds, _names, _styles, inner) | _single_steps, min_size=1, max_size=5
    ),
    max_leaves=25,
)


class Spans(list):
    """A listener that keeps its spans."""

    def on_span(self, span):
        self.append(span)


def compiling(name):
    return kprof.Annotation(fmt.COMPILE, name)


def play(program, player=None):
    """Run a program. Return a recording and its live spans for each listener that it started."""
    player = player or SpanPlayer()
    try:
        _on_thread(player.main, program)
    finally:
        engine.set_time(None)
    return player.finished


def _on_thread(function, *args):
    errors = []

    def run():
        try:
            function(*args)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


class SpanPlayer(Player):
    def __init__(self):
        super().__init__()
        self.listening = []  # (recording, registration), which start and stop together
        self.finished = []

    def main(self, program):
        self.listen()
        self.run(program)
        kprof.resume()
        while self.listening:
            self.unlisten()

    def listen(self):
        self.listening.append((kprof.record(auto=False).__enter__(), kprof.register(Spans())))

    def unlisten(self):
        recording, registration = self.listening.pop()
        registration.unregister()
        recording.__exit__(None, None, None)
        self.finished.append((recording, registration.listener))

    def run(self, steps):
        for verb, *arguments in steps:
            super().run([("wait", 1)])  # so that no compilation ends just as a section does
            if verb == "listen":
                if len(self.listening) < 3:
                    self.listen()
            elif verb == "unlisten":
                if len(self.listening) > 1:
                    self.unlisten()
            elif verb in ("copy", "upload"):
                with self.copy(verb, arguments[0]):
                    super().run([("wait", 7)])
            else:
                super().run([(verb, *arguments)])
        super().run([("wait", 1)])

    def copy(self, verb, name):
        if verb == "copy":
            return kprof.copying(name, "source", 8)
        sides = ev.AllocDescriptor("Cuda", name), ev.AllocDescriptor("Host", name)
        return detailed_events.copying("to the device", *sides, ev.device_id("Cuda"), "", 0)

    def block(self, kind, name, style, steps):
        if style == "generator" and kind != "compile":
            annotation = kprof.region(name) if kind == "region" else kprof.kernel(name, kind)
            # Behind another decorator, the making of the generator is a continued span.
            decorated = functools.wraps(self.generate)(lambda steps: self.generate(steps))
            for _ in annotation(decorated if len(steps) % 2 else self.generate)(steps):
                self.run([("wait", 5)])
        elif style == "continued":
            span = compiling(name)
            span.__enter__()
            self.run(steps)
            span._exit_with_flags(fmt.END_CONTINUED)
        elif style == "thread":
            _on_thread(super().block, kind, name, "with", steps)
        elif style == "tasks" and asyncio._get_running_loop() is None:
            asyncio.run(self.gather(name, steps))
        else:
            super().block(kind, name, style, steps)

    def generate(self, steps):
        for step in steps:
            yield self.run([step])

    async def gather(self, name, steps):
        async def task(own_steps):
            with kprof.region(name):
                for step in own_steps:
                    self.run([step])
                    await asyncio.sleep(0)

        await asyncio.gather(task(steps[::2]), task(steps[1::2]))


def assert_spans_match_report(live, trace):
    """Check that a replay gives the `live` spans, and that they add up to the trace's summary."""
    trace.replay(replayed := Spans())
    assert collections.Counter(live) == collections.Counter(replayed)

    summary = trace.summary().to_dict()
    by_row = collections.defaultdict(list)
    for span in live:
        by_row[span.name, span.kind, span.space].append(span)
    for row in summary["rows"]:
        spans = by_row.pop((row["name"], row["kind"], row["space"]), [])
        calls = [span.duration_ns for span in spans if not span.continued]
        assert (len(calls), min(calls, default=None), max(calls, default=None)) == (
            row["calls"],
            row["min_ns"],
            row["max_ns"],
        ), row
        if not row["unfinished"]:  # the report also has the time of spans that never ended
            outermost = [span for span in spans if not span.recursive]
            assert sum(span.duration_ns for span in outermost) == row["total_ns"], row
            assert sum(span.compile_ns for span in outermost) == row["compile_ns"], row
    assert not by_row
