"""Random annotated programs, and a model that predicts each one's summary.

A program is a list of steps. A step is (verb, *arguments), or a block: (kind, name, style, steps).
Run as a script, this plays each program that it reads from stdin, and prints the events.
"""

import collections
import json
import sys
import threading

from hypothesis import strategies as st

import kprof
from kprof.core.backend import engine
from kprof.tracefile import layout

names = st.sampled_from(["a", "b", "c", "", 'q"\\\n', "求解\ud800\0", "long " * 900])
single_steps = st.one_of(
    st.tuples(st.just("wait"), st.integers(0, 10**7)),
    st.tuples(st.sampled_from(["push", "mark", "fence"]), names),
    st.tuples(st.sampled_from(["start", "stop", "close"]), st.integers(0, 1)),
    st.tuples(st.sampled_from(["pop", "pop", "pause", "resume", "resume"])),
)
blocks = st.sampled_from(["region", "region", "for", "reduce", "scan", "compile"])
programs = st.recursive(
    st.lists(single_steps, max_size=5),
    lambda inner: st.lists(
        single_steps | st.tuples(blocks, names, st.sampled_from(["with", "call", "raise"]), inner),
        max_size=6,
    ),
    max_leaves=30,
)


def play(program):
    """Run a program on a new thread, with a manual clock.

    Return its recording, and the events that a listener received.
    """
    received = []
    recordings = []

    def main():
        player = Player()
        with kprof.record(auto=False) as recording, kprof.register(received.append):
            player.run(program)
            kprof.resume()
        recordings.append(recording)

    try:
        thread = threading.Thread(target=main)
        thread.start()
        thread.join()
    finally:
        engine.set_time(None)
    return recordings[0], received


class Player:
    """Runs a program's steps through kprof's public functions."""

    def __init__(self):
        self.now = 0
        self.sections = {}
        engine.set_time(0)

    def run(self, steps):
        for verb, *arguments in steps:
            if len(arguments) == 3:
                self.block(verb, *arguments)
            elif verb == "wait":
                self.now += arguments[0]
                engine.set_time(self.now)
            elif verb in ("start", "stop", "close"):
                (key,) = arguments
                section = self.sections.pop(key, None) or kprof.Section(f"section {key}")
                getattr(section, verb)()
                if verb != "close":
                    self.sections[key] = section
            elif verb in ("push", "pop"):
                getattr(kprof, f"{verb}_region")(*arguments)
            else:
                getattr(kprof, verb)(*arguments)

    def block(self, kind, name, style, steps):
        """Run steps inside a span: a `with` block, a decorated call, or a block that raises."""
        if kind == "compile":
            annotation = kprof.Annotation(layout.COMPILE, name)
        else:
            annotation = kprof.region(name) if kind == "region" else kprof.kernel(name, kind)
        if style == "call":
            return annotation(self.run)(steps)
        try:
            with annotation:
                self.run(steps)
                if style == "raise":
                    raise KeyError
        except KeyError:
            return None


class Model:
    """Computes the rows that a program should give, directly from its steps and with no trace."""

    def __init__(self, program):
        self.stack = []  # (row's key, "block" or "pushed") for each open span
        self.sections = {}  # the row's key for each running section
        self.paused = False
        self.rows = collections.defaultdict(collections.Counter)
        self.wall_ns = self.untracked_ns = 0
        self.run(program)
        for key in [key for key, _ in self.stack] + list(self.sections.values()):
            self.count(key, "unfinished")

    def count(self, key, metric, amount=1):
        if key:
            self.rows[key][metric] += amount

    def key(self, name, kind):
        """Return the row's key for a span that begins now, or None during a pause."""
        return None if self.paused else (name, kind)

    def run(self, steps):
        for verb, *arguments in steps:
            if len(arguments) == 3:
                depth = len(self.stack)
                self.stack.append((self.key(arguments[0], verb), "block"))
                self.run(arguments[2])
                while len(self.stack) > depth:
                    self.count(self.stack.pop()[0], "calls")
            elif verb == "wait":
                self.wait(arguments[0])
            elif verb == "push":
                self.stack.append((self.key(arguments[0], "region"), "pushed"))
            elif verb == "pop" and self.stack and self.stack[-1][1] == "pushed":
                self.count(self.stack.pop()[0], "calls")
            elif verb == "fence":
                self.count(self.key(arguments[0], "fence"), "calls")
            elif verb == "start" and not self.paused:
                self.sections[arguments[0]] = (f"section {arguments[0]}", "section")
            elif verb in ("stop", "close"):
                self.count(self.sections.pop(arguments[0], None), "calls")
            elif verb in ("pause", "resume"):
                self.paused = verb == "pause"

    def wait(self, ns):
        """Add `ns` to the times of all the spans and sections that are open."""
        nested = [key for key, _ in self.stack if key]
        sections = list(self.sections.values())
        compiling = bool(nested) and nested[-1][1] == "compile"
        self.wall_ns += ns
        if not (nested or sections or self.paused):
            self.untracked_ns += ns
        for key in set(nested + sections):
            self.count(key, "compile_ns" if compiling and key[1] != "compile" else "total_ns", ns)
        for key in nested[-1:] + ([] if compiling else sections):
            self.count(key, "self_ns", ns)


def portable(events):
    """Return events as JSON data, with ids renumbered in order of first use.

    The two engines choose different ids, so this makes their events comparable.
    """
    ids = collections.defaultdict(lambda: len(ids))
    return [
        [
            type(event).__name__,
            event.time_ns,
            [getattr(event, field, None) for field in ("name", "dev_id")],
            [ids[f, getattr(event, f)] for f in ("event_id", "section_id") if hasattr(event, f)],
        ]
        for event in events
    ]


if __name__ == "__main__":
    print(engine.NAME, flush=True)
    for line in sys.stdin:
        recording, _ = play(json.loads(line))
        print(json.dumps(portable(recording.trace().events())), flush=True)
