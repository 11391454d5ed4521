"""The sampled stacks of a run as a prefix tree, which is what a flame graph draws."""

import heapq
from collections.abc import Iterable, Mapping

from kprof.analysis.lines.frames import Frame, placeholder

ROOT = 0  # the node above the outermost frames
#: Stands for all the callees of one node that pruning has removed.
MERGED = placeholder("(merged)")
_MAX_NODES = 1_000_000  # a tree that outgrows this is pruned to a quarter, to bound its memory
_MAX_DEPTH = 400  # more than the sampler records, so only a damaged file reaches this


class StackTree:
    """Each node is one frame, with its line, under one chain of callers. Parents come first.

    The lists are by node. `cpu_ns` and `waiting_ns` are self times: they leave out the callees.
    """

    def __init__(self) -> None:
        self.parents = [ROOT]
        self.frames = [placeholder("(all)")]
        self.cpu_ns = [0]
        self.waiting_ns = [0]
        self.merged_frames = 0  # how many nodes pruning has removed
        self._nodes: dict[tuple[int, Frame], int] = {}  # by parent and frame

    def __len__(self) -> int:
        return len(self.parents)

    def add(self, frames: Iterable[Frame], weight_ns: int, waiting: bool) -> None:
        """Add time to one stack, whose `frames` are given outermost first."""
        node = ROOT
        for frame in frames:
            node = self._child(node, frame)
        (self.waiting_ns if waiting else self.cpu_ns)[node] += weight_ns
        self._bound_memory()

    def merge(self, other: "StackTree", new_paths: Mapping[str, str] | None = None) -> None:
        """Add the stacks of `other`. `new_paths` has replacements for some of its files' paths."""
        nodes = [ROOT]
        for old in range(1, len(other)):
            frame = other.frames[old]
            if new_paths and frame.file in new_paths:
                frame = frame._replace(file=new_paths[frame.file])
            nodes.append(node := self._child(nodes[other.parents[old]], frame))
            self.cpu_ns[node] += other.cpu_ns[old]
            self.waiting_ns[node] += other.waiting_ns[old]
        self.merged_frames += other.merged_frames
        self._bound_memory()

    def with_paths(self, new_paths: Mapping[str, str]) -> "StackTree":
        """Return the tree with some of its files' paths replaced."""
        if not new_paths:
            return self
        result = StackTree()
        result.merge(self, new_paths)
        return result

    def pruned(self, max_nodes: int) -> "StackTree":
        """Return a tree with the `max_nodes` widest nodes, and the same total times.

        The time of the others goes to a `MERGED` child of their nearest ancestor that is kept.
        """
        kept = self._widest(max_nodes)
        result = StackTree()
        result.merged_frames = self.merged_frames
        nodes = [ROOT]
        for old in range(1, len(self)):
            node = nodes[self.parents[old]]
            if result.frames[node] != MERGED:
                node = result._child(node, self.frames[old] if old in kept else MERGED)
            nodes.append(node)
            result.merged_frames += old not in kept and self.frames[old] != MERGED
            result.cpu_ns[node] += self.cpu_ns[old]
            result.waiting_ns[node] += self.waiting_ns[old]
        return result

    def depths(self) -> list[int]:
        """Return the number of frames in the stack that ends at each node."""
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    def _widest(self, count: int) -> set[int]:
        """Return the `count` nodes with the largest share of the CPU time or of the waiting.

        No node is wider than its parent, and ties go to the parent, so they form a tree.
        """
        cpu_ns, waiting_ns = self._with_callees(self.cpu_ns), self._with_callees(self.waiting_ns)
        all_cpu_ns, all_waiting_ns = cpu_ns[ROOT] or 1, waiting_ns[ROOT] or 1

        def order(node: int) -> tuple[float, int]:
            return -max(cpu_ns[node] / all_cpu_ns, waiting_ns[node] / all_waiting_ns), node

        nodes = (node for node, depth in enumerate(self.depths()) if 0 < depth <= _MAX_DEPTH)
        return set(heapq.nsmallest(count, nodes, key=order))

    def _with_callees(self, self_ns: list[int]) -> list[int]:
        totals = self_ns.copy()
        for node in range(len(self) - 1, ROOT, -1):
            totals[self.parents[node]] += totals[node]
        return totals

    def _child(self, parent: int, frame: Frame) -> int:
        node = self._nodes.setdefault((parent, frame), len(self.parents))
        if node == len(self.parents):
            self.parents.append(parent)
            self.frames.append(frame)
            self.cpu_ns.append(0)
            self.waiting_ns.append(0)
        return node

    def _bound_memory(self) -> None:
        if len(self.parents) > _MAX_NODES:
            vars(self).update(vars(self.pruned(_MAX_NODES // 4)))
