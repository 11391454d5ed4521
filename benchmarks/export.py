"""How long `kprof export` takes as a whole process, how large its files are, and its memory."""

import functools
import tempfile
from collections import defaultdict
from pathlib import Path

import kprof
from benchmarks.harness import Result, medians, run_python
from benchmarks.report import SPANS, emit

ROUNDS = 3
FORMATS = ("perfetto", "chrome", "speedscope", "parquet")

# In a process of its own, for its peak memory. Only the saving is timed.
_PEER = """
import sys
from benchmarks.report import viztracer_save
open(sys.argv[2], "w").write(str(viztracer_save(sys.argv[1])))
"""


def run():
    sizes, peaks = {}, defaultdict(int)
    with tempfile.TemporaryDirectory() as folder:
        output, timing = Path(folder, "output.json"), Path(folder, "seconds")
        for name, spans in (("small", SPANS), ("large", 10 * SPANS)):
            with kprof.record(Path(folder, name), auto=False):
                emit(kprof.kernel, spans)

        def measure(key, *args):
            seconds, peak = run_python(*args)
            sizes[key], peaks[key] = output.stat().st_size, max(peaks[key], peak)
            output.unlink()
            return seconds

        def export(form, name):
            command = ("export", Path(folder, name), "--format", form, "-o", output)
            return measure((form, name), "-m", "kprof", *command)

        def viztracer_save():
            measure("peer", "-c", _PEER, output, timing)
            return float(timing.read_text())

        keys = [(form, name) for form in FORMATS for name in ("small", "large")]
        contenders = {key: functools.partial(export, *key) for key in keys}
        seconds = medians(contenders | {"peer": viztracer_save}, ROUNDS)

    def measured(key):
        return (
            f"{seconds[key]:.2f} s, {sizes[key] / 1e6:.0f} MB file, {peaks[key] / 1e6:.0f} MB peak"
        )

    for form in FORMATS:
        small, large = (form, "small"), (form, "large")
        yield Result(
            f"Export to {form}, 1 million spans",
            measured(small),
            f"viztracer saving as many: {measured('peer')}",
            f"1/{seconds['peer'] / seconds[small]:.1f} of the time",
            "faster",
            seconds[small] < seconds["peer"],
        )
        growth = peaks[large] / peaks[small]
        yield Result(
            f"Export to {form}, 10 million spans",
            measured(large),
            "itself on 1 million",
            f"{growth:.2f}x the memory",
            "1.25x, 60 s",
            growth <= 1.25 and seconds[large] < 60,
        )
