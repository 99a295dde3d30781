"""Tree ensembles. A classifier, or a node with a post_transform, expands into one that only sums its trees."""

from typing import Any

import numpy as np

from opruntime.codegen.kinds.trees import MOST_TOGETHER, TOTAL_LANES, WalkArguments, WalkSchedule, WalkTrees
from opruntime.ir import Node
from opruntime.ir.types import FLOAT64
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Pending, apply, load
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import lowers, unless
from opruntime.lowering.views import View


def _transforms(node: Node) -> bool:
    return node.attrs["post_transform"] not in (0, "NONE")


@lowers(
    "TreeEnsemble",
    "TreeEnsembleRegressor",
    refuses=unless(lambda node: not _transforms(node), "a post_transform"),
    expands=_transforms,
)
def _trees(r: Lowering, node: Node) -> Pending:
    from opruntime.ops.ml.trees import forest_of

    x, (forest, base) = r.view(node.operands[0]), forest_of(node)
    x = x if x.rank == 2 else x.along([None, 0])
    r.require(r.assumptions.at_least(x.dims[1], max(forest.width, 1)), "the trees read more features than X has")
    together = min(MOST_TOGETHER, max(forest.trees, 1))
    tables = forest.walk_tables(x.dtype, together, TOTAL_LANES)
    r.require(tables is not None, "a threshold that is not a number, or too many nodes")
    assert tables is not None
    y, targets = r.allocate(FLOAT64, node.output.dims), forest.tally.targets
    votes: Any = "only" if targets == 1 else "all" if tables.voted is None else "one"
    pitch = tables.weights.shape[1] if votes == "all" else targets
    arguments = WalkArguments(
        x=x,
        y=y,
        columns=r.constant(tables.columns),
        column_count=len(tables.columns),
        nodes=r.constant(tables.nodes),
        roots=r.constant(tables.roots),
        trees=len(tables.roots),
        depth=tables.depth,
        weights=r.constant(tables.weights),
        voted=None if tables.voted is None else r.constant(tables.voted),
        targets=targets,
        pitch=pitch,
    )
    schedule = WalkSchedule(
        rows=x.dims[0],
        row_bytes=8 * pitch + x.dtype.itemsize * len(tables.columns),
        cycles_each=3 * len(tables.roots) * min(tables.depth + 1, 20) + 2 * len(tables.columns),
    )
    combine: Any = forest.tally.combine.__name__
    r.launch(Launch(WalkTrees(x.dtype, together, votes, combine).shared(), arguments, schedule), [y])
    scores = apply("divide", load(y), r.number(forest.tally.divisor, FLOAT64, y.dims))
    offsets: View = r.broadcast(r.constant(np.asarray(base, FLOAT64)), y.dims)
    return Pending(apply("add", scores, load(offsets)).cast(node.output.dtype), y.dims)
