"""NonMaxSuppression: each class of each image keeps its boxes, and a second kernel lists them all."""

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.fusion import ARITHMETIC
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.ranking import Candidates, each_passing, key_of
from opruntime.codegen.language import BOOL, F32, I32, I64, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import BoundCut, Count, Schedule, own_units, share_evenly

_PARTS = 5  # of an outline: the two low edges, the two high edges and the area
_SLACK = 64  # floats after each part's list, for its last vectors


class KeptArguments(Arguments[S, P]):
    kept: P
    """[units, 1 + room] int32: how many boxes a class keeps, and then which."""
    room: S
    classes: S


class SuppressArguments(KeptArguments[S, P]):
    boxes: P
    scores: P
    length: S
    limit: P
    overlap: P
    least_score: P | None


class Suppress(Kernel):
    """A unit is one class of one image."""

    is_centred: bool
    has_least_score: bool

    def emit(self, k: Task) -> None:
        args, lanes = k.arguments(SuppressArguments), 2 * k.machine.lanes(F32)
        limit, overlap = k.at_most(args.limit.of(I64)[0], args.room), args.overlap.of(F32)[0]
        k.fault(~((overlap >= 0) & (overlap <= 1)))
        least = args.least_score.of(F32)[0] if self.has_least_score and args.least_score else None
        ranked = Candidates(k, I32, args.length)
        winners = [ranked.end.of(F32) + part * (args.room + _SLACK) for part in range(_PARTS)]
        with k.loop(*own_units(k)) as unit:
            scores, boxes = (
                args.scores.of(F32) + unit * args.length,
                args.boxes.of(F32) + unit // args.classes * args.length * 4,
            )
            kept, total, ranked.count.value = args.kept.of(I32) + unit * (args.room + 1), k.variable(0), 0
            each_passing(
                k,
                scores,
                args.length,
                lambda score: score.equals(score) if least is None else score > least,
                lambda at: ranked.append(key_of(scores[at]), at),
            )
            ranked.sort()
            rank = k.variable(0)
            with k.repeat(lambda: (rank.value < ranked.count.value) & (total.value < limit)):
                box = ranked.positions[rank.value]
                outline = self._outline(boxes + 4 * box.to(I64))
                at, is_beaten = k.variable(0), k.variable(k.constant(False, BOOL))
                with k.repeat(lambda: (at.value < total.value) & ~is_beaten.value):
                    share = _shared_over_union(outline, [(part + at.value).load(lanes) for part in winners])
                    is_beaten.value = (share > overlap).any()
                    at.value += lanes
                with k.when(~is_beaten.value):
                    for part, value in zip(winners, outline):
                        with k.when((total.value % lanes).equals(0)):  # an empty box overlaps none
                            (part + total.value).store(k.constant(0, F32, lanes))
                        part[total.value] = value
                    total.value += 1
                    kept[total.value] = box
                rank.value += 1
            kept[0] = total.value

    def _outline(self, box: Pointer) -> list[Expr]:
        pairs = [(box[axis], box[axis + 2]) for axis in range(2)]
        if self.is_centred:
            low, high = [a - b / 2 for a, b in pairs], [a + b / 2 for a, b in pairs]
        else:
            low, high = ([ARITHMETIC[name](*pair) for pair in pairs] for name in ("minimum", "maximum"))
        return [*low, *high, (high[0] - low[0]) * (high[1] - low[1])]


def _shared_over_union(a: list[Expr], b: list[Expr]) -> Expr:
    k = a[0].k
    down, across = (k.at_least(k.at_most(a[i + 2], b[i + 2]) - k.at_least(a[i], b[i]), 0) for i in range(2))
    return down * across / (a[4] + b[4] - down * across)


class SuppressSchedule(Schedule):
    units: Count
    length: Count
    room: Count

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        scratch = Candidates.bytes_for(I32, self.length) + 4 * _PARTS * (self.room + _SLACK)
        return share_evenly(threads, self.units, 4 * self.length + 3000, scratch)


class ListArguments(KeptArguments[S, P]):
    rows: P
    units: S


class ListKept(Kernel):
    """One task, which writes each kept box's image, class and number, and then rows of -1."""

    def emit(self, k: Task) -> None:
        args, written = k.arguments(ListArguments), k.variable(0)
        rows, lanes = args.rows.of(I64), k.machine.lanes(I64)
        with k.loop(0, args.units) as unit:
            kept, owner = args.kept.of(I32) + unit * (args.room + 1), k.unravel(unit, [0, args.classes])
            with k.loop(0, kept[0].to(I64)) as i:
                for column, value in enumerate([*owner, kept[i + 1]]):
                    rows[written.value + column] = value
                written.value += 3
        nothing = k.constant(-1, I64, lanes)
        k.vectors(written.value, 3 * args.units * args.room, lanes, lambda at, mask: (rows + at).store(nothing, mask))
