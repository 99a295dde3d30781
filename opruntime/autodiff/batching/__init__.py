"""`vmap`: a graph for one example as a graph for many. `ops/batching.py` has the words, and what the records supply."""

from opruntime.autodiff.batching.batcher import Batcher
from opruntime.autodiff.batching.mapped_graph import vmap

__all__ = ["Batcher", "vmap"]
