"""`kprof run --tool slowest script.py` names the three slowest single calls of regions."""

import heapq
import sys


class Slowest:
    def __init__(self):
        self.slowest = []

    def on_span(self, span):
        if span.kind == "region":
            heapq.heappush(self.slowest, (span.duration_ns, span.name))
            if len(self.slowest) > 3:
                heapq.heappop(self.slowest)

    def finalize(self):
        for ns, name in sorted(self.slowest, reverse=True):
            print(f"slowest: {ns / 1e6:9.3f} ms  {name!r}", file=sys.stderr)
