"""Planning and running graphs.

A `session` keeps a `program` for each set of fed and fetched names, which chooses a `plan` for each run. `planner`
makes the plain plan, of `numpy_step`s alone. `tuning` makes the others: it cuts the graph into `stages` and lowers
them, and `assembly` turns each region into a `native_step`, which runs a `table` of launches.
"""

from opruntime.runtime.session import Session

__all__ = ["Session"]
