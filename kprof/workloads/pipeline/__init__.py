"""A data pipeline that prepares batches on background threads while its consumer works.

In a profile, each stage's work is a region, each wait is a fence, and each transfer is a deep copy.
The consumer's waits are named `starved by STAGE`.
"""

from kprof.workloads.pipeline.batches import Batch
from kprof.workloads.pipeline.external import ExternalInput
from kprof.workloads.pipeline.graph import Graph, Output
from kprof.workloads.pipeline.images import Decoder, Resize
from kprof.workloads.pipeline.operators import Contiguous
from kprof.workloads.pipeline.pipeline import Pipeline
from kprof.workloads.pipeline.serialization import dumps, is_loadable, loads
from kprof.workloads.pipeline.sources import FileReader, Uniform

__all__ = [
    "Batch",
    "Contiguous",
    "Decoder",
    "ExternalInput",
    "FileReader",
    "Graph",
    "Output",
    "Pipeline",
    "Resize",
    "Uniform",
    "dumps",
    "is_loadable",
    "loads",
]
