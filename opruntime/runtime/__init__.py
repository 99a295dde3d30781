"""Planning and running graphs.

    Graph --planner--> plan (plain data, cached) --executor--> arrays

A `session` poses a `problem` for each set of fed and fetched names, and keeps a `program` for it, which chooses a plan
for each run. A `stream` carries state from run to run. A `model` is a graph as the cache of plans knows it.
"""

from opruntime.runtime.session import Session

__all__ = ["Session"]
