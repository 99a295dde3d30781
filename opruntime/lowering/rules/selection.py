"""TopK and NonMaxSuppression."""

from opruntime.codegen.kinds.suppression import ListArguments, ListKept, Suppress, SuppressArguments, SuppressSchedule
from opruntime.codegen.kinds.top_k import MOST_IN_REGISTERS, Top, TopArguments, TopSchedule
from opruntime.codegen.language import I32
from opruntime.codegen.schedules import Evenly
from opruntime.ir import Node, dims, shapes
from opruntime.ir.dims import Dim
from opruntime.ir.types import FLOAT32, INT64
from opruntime.lowering.context import Lowering
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import NUMBERS, lowers, unless
from opruntime.lowering.requirements import MISFIT
from opruntime.lowering.rules.gathering import checked_result
from opruntime.lowering.views import View


def _require_short(r: Lowering, length: Dim) -> None:
    r.require(r.assumptions.at_least(2**31 - 1, length), "an axis longer than an int32 counts")


@lowers("TopK", dtypes=NUMBERS, data_inputs=1)
def _top_k(r: Lowering, node: Node) -> tuple[View, View]:
    x, sizes = r.view(node.operands[0]), node.outputs[0].dims
    axis = shapes.axis_index(node.attrs["axis"], x.rank)
    length, count, order = x.dims[axis], sizes[axis], [*(other for other in x.order if other != axis), axis]
    r.require(r.assumptions.at_least(length, count), MISFIT)
    _require_short(r, length)
    values, positions = (r.allocate(dtype, sizes, order) for dtype in (x.dtype, INT64))
    few = count if isinstance(count, int) and count <= MOST_IN_REGISTERS else 0
    arguments = TopArguments(x=r.dense(x, order), values=values, positions=positions, length=length, count=count)
    rows = dims.product(sizes[other] for other in order[:-1])
    schedule = TopSchedule(dtype=x.dtype, rows=rows, length=length, count=count)
    r.launch(Launch(Top(x.dtype, bool(node.attrs["largest"]), few).shared(), arguments, schedule), [values, positions])
    return values, positions


@lowers(
    "NonMaxSuppression",
    dtypes={FLOAT32, INT64},
    refuses=unless(
        lambda node: bool(node.attrs["room"] and node.input(2)), "the shape of its result depends on the data"
    ),
    expands=lambda node: not node.attrs["room"],
)
def _suppress(r: Lowering, node: Node) -> View:
    boxes, scores = (r.dense(r.view(value)) for value in node.operands[:2])
    limit, overlap, least_score = (value and r.view(value) for value in map(node.input, (2, 3, 4)))
    assert limit is not None
    images, classes, length = scores.dims
    r.require_same(boxes.dims, (images, length, 4))
    r.require(all(r.assumptions.equal(view.size, 1) for view in (limit, overlap, least_score) if view), MISFIT)
    _require_short(r, length)
    units, room = images * classes, dims.minimum(node.attrs["room"], length)
    kept, rows = checked_result(r, I32, [units, room + 1]), checked_result(r, INT64, node.output.dims)
    r.require_same(rows.dims, (units * room, 3))
    arguments = SuppressArguments(
        kept=kept,
        room=room,
        classes=classes,
        boxes=boxes,
        scores=scores,
        length=length,
        limit=limit,
        overlap=overlap or r.filled(0, FLOAT32, 1),
        least_score=least_score,
    )
    kernel = Suppress(bool(node.attrs["center_point_box"]), least_score is not None).shared()
    r.launch(Launch(kernel, arguments, SuppressSchedule(units=units, length=length, room=room)), [kept])
    listed = ListArguments(kept=kept, room=room, classes=classes, rows=rows, units=units)
    r.launch(Launch(ListKept().shared(), listed, Evenly(units=1, cycles_each=1)), [rows])
    return rows
