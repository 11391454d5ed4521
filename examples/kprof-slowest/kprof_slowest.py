"""`kprof run --tool slowest script.py` names the three slowest single calls of regions."""

import heapq
import sys
from collections import defaultdict


class Slowest:
    def __init__(self):
        self.open = defaultdict(list)  # a stack of open regions for each process and track
        self.slowest = []

    def push_region(self, event):
        self.open[event.pid, event.track_id].append(event)

    def pop_region(self, event):
        begin = self.open[event.pid, event.track_id].pop()
        heapq.heappush(self.slowest, (event.time_ns - begin.time_ns, begin.name))
        if len(self.slowest) > 3:
            heapq.heappop(self.slowest)

    def finalize(self):
        for ns, name in sorted(self.slowest, reverse=True):
            print(f"slowest: {ns / 1e6:9.3f} ms  {name!r}", file=sys.stderr)
