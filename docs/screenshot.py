"""Makes docs/viewer.svg, a picture of the live viewer on examples/heat.py as it runs."""

import asyncio
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kprof.analysis.live.follow import LiveAnalysis
from kprof.live.app import Viewer
from kprof.tracefile.errors import TraceError

DOCS = Path(__file__).resolve().parent


class Still:
    error = None

    def __init__(self, snapshot):
        self.snapshot = snapshot


def snapshot_in_mid_run(trace):
    while True:
        time.sleep(0.1)
        try:
            analysis = LiveAnalysis(trace)
        except TraceError:
            continue
        analysis.read()
        snapshot = analysis.snapshot()
        if snapshot.ended or any(row["calls"] > 10_000 for row in snapshot.summary["rows"]):
            return snapshot


async def draw(snapshot):
    async with Viewer(Still(snapshot)).run_test(size=(96, 21)) as pilot:
        await pilot.pause()
        svg = pilot.app.export_screenshot(title="kprof run --live examples/heat.py", simplify=True)
    return re.sub(r"@font-face \{.*?\}\s*", "", svg, flags=re.DOTALL)  # they are on the web


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "kprof",
            "run",
            "-o",
            folder,
            "examples/heat.py",
            "--steps=999",
        ]
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen(command, cwd=DOCS.parent, **quiet) as program:
            snapshot = snapshot_in_mid_run(folder)
            program.terminate()
    Path(sys.argv[1] if sys.argv[1:] else DOCS / "viewer.svg").write_text(
        asyncio.run(draw(snapshot))
    )
