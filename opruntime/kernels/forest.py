"""Decision trees, walked one level at a time for many rows and trees at once."""

import enum
from dataclasses import dataclass

import numpy as np

from opruntime.errors import Error
from opruntime.ir.types import FLOAT32, FLOAT64
from opruntime.kernels import memory
from opruntime.kernels.lookup import KeyIndex
from opruntime.kernels.pool import parallel_for

_ROWS = 512  # walked together
_WALKS = 1 << 16  # pairs of a row and a tree walked together
_SWEEP_EVERY = 4  # levels between looks for walks that have ended


class Mode(enum.IntEnum):
    """What a node tests, numbered as in ONNX."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


@dataclass(frozen=True)
class Nodes:
    """An entry for each node of every tree, leaves included. Children are positions in these arrays."""

    modes: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    missing_is_true: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray


@dataclass(frozen=True)
class Votes:
    """An entry for each weight that a leaf gives to a target."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class WalkTables:
    """A forest for generated code, in which every test is `cell <= threshold`."""

    columns: np.ndarray
    """For each cell that tests read, twice its feature, plus 1 if a NaN is to be read as -inf, and so pass."""
    nodes: np.ndarray
    """A row of int32 for each: the next node if its test fails and if it passes, its cell, and last its threshold.
    A node is named by the place of its first word, and a leaf leads back to itself."""
    roots: np.ndarray
    depth: int
    weights: np.ndarray
    voted: np.ndarray | None
    """Each leaf's target, if it has one weight."""


class Forest:
    """Calling it gives [rows, targets] in float64. `members` pairs each BRANCH_MEMBER node with each of its values.

    Every ordering test is rewritten as `x <= threshold`. A node's state is twice its position, so that the state plus
    the test's outcome indexes the next state, and a leaf leads back to itself.
    """

    def __init__(
        self,
        nodes: Nodes,
        roots: np.ndarray,
        votes: Votes,
        targets: int,
        aggregate: str,
        members: tuple[np.ndarray, np.ndarray] = (np.zeros(0, np.intp), np.zeros(0)),
    ) -> None:
        modes, count = nodes.modes, len(nodes.modes)
        leaf = modes == Mode.LEAF
        children = np.where(leaf[:, None], np.arange(count)[:, None], np.stack([nodes.if_false, nodes.if_true], axis=1))
        features = np.where(leaf, 0, nodes.features)
        _check_range(children, count, "a branch leads to a node that does not exist")
        _check_range(roots, count, "a tree's root does not exist")
        _check_range(features, np.iinfo(np.int32).max, "a feature's number is out of range")
        self._depth = _depth(children, leaf)
        self.width = int(features[~leaf].max(initial=-1)) + 1

        negated = np.isin(modes, [Mode.BRANCH_GT, Mode.BRANCH_GTE, Mode.BRANCH_NEQ])
        self._roots, self.trees = 2 * roots, len(roots)
        self._next = 2 * np.where(negated[:, None], children[:, ::-1], children).ravel()
        self._is_branch, self._features = (~leaf).repeat(2), features.repeat(2)
        self._nan_passes = (((nodes.missing_is_true != 0) | (modes == Mode.BRANCH_NEQ)) != negated).repeat(2)
        thresholds = _inclusive_thresholds(nodes.thresholds, np.isin(modes, [Mode.BRANCH_LT, Mode.BRANCH_GTE]))
        self._thresholds = {dtype: each.repeat(2) for dtype, each in thresholds.items()}

        equal = np.flatnonzero(np.isin(modes, [Mode.BRANCH_EQ, Mode.BRANCH_NEQ]))
        owners, values = np.concatenate([members[0], equal]), np.concatenate([members[1], nodes.thresholds[equal]])
        self._tests_set = (~leaf & (modes >= Mode.BRANCH_EQ)).repeat(2)
        self._has_sets, self._value_codes, self._radix = self._tests_set.any(), KeyIndex(values), len(values) + 1
        self._members = KeyIndex(2 * owners * self._radix + self._value_codes(values))
        self._sets = owners, values
        self.tally = _Tally(votes, leaf, targets, aggregate, len(roots))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if x.shape[1] < self.width:
            raise Error(f"the trees read {self.width} features, but X has {x.shape[1]}")
        x = np.ascontiguousarray(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
        out = memory.empty((len(x), self.tally.targets), FLOAT64)

        def predict(part: slice) -> None:
            rows, totals = x[part], out[part]
            step, has_nan = _WALKS // len(rows), bool(np.isnan(rows).any())
            self.tally.start(totals)
            for first in range(0, len(self._roots), step):
                self.tally.add(totals, self._walk(rows, self._roots[first : first + step], has_nan))
            self.tally.finish(totals)

        parallel_for(len(x), predict, len(x) * len(self._roots) * self._depth, _ROWS)
        return out

    def walk_tables(self, dtype: np.dtype, together: int, lanes: int) -> WalkTables | None:
        """Trees that give no vote fill up the last group of `together`, and rows of weights fill whole `lanes`."""
        children, features, nan_passes = self._next.reshape(-1, 2) // 2, self._features[::2], self._nan_passes[::2]
        count, is_set, thresholds = len(children), self._tests_set[::2], self._thresholds[dtype][::2]
        # A set becomes a chain, in rising order, of `x <= value`, each followed by `x < value` if it passes.
        owners, values = (each[~np.isnan(self._sets[1])] for each in self._sets)
        order = np.lexsort((values, owners))
        owners, values = owners[order], values[order]
        links, outside, inside = count + np.arange(len(owners)), children[owners, 0], children[owners, 1]
        is_first, is_last = np.diff(owners, prepend=-1) != 0, np.diff(owners, append=-1) != 0
        entries = children[:, 0].copy()
        entries[owners[is_first]] = links[is_first]
        heads = children.copy()
        if (np.isnan(thresholds) & nan_passes & self._is_branch[::2] & ~is_set).any():
            return None
        # A set's own node only sends on a NaN that passes: it fails `x <= inf`, where all else enters the chain.
        heads[is_set] = np.stack([np.where(nan_passes, children[:, 1], children[:, 0]), entries], 1)[is_set]
        silent = count + 2 * len(owners)
        children = np.concatenate(
            [
                heads,
                np.stack([np.where(is_last, outside, links + 1), links + len(owners)], 1),
                np.stack([inside, outside], 1),
                [[silent] * 2],
            ]
        )
        bounds = (_inclusive_thresholds(values, strict)[dtype] for strict in (False, True))
        thresholds = np.concatenate([np.where(is_set, np.inf, thresholds), *bounds, [0]]).astype(dtype)
        reads = np.concatenate([2 * features + (nan_passes & ~is_set), np.tile(2 * features[owners], 2), [0]])
        columns, cells = np.unique(reads, return_inverse=True)
        nodes = np.zeros((len(children), 4 if dtype == FLOAT32 else 8), np.int32)
        if nodes.size >= 2**31:
            return None
        nodes[:, :2], nodes[:, 2], nodes.view(dtype)[:, -1] = children * nodes.shape[1], cells, thresholds
        roots = np.append(self._roots // 2, [silent] * (-self.trees % together if self.trees else 1)) * nodes.shape[1]
        depth = self._depth * (int(np.bincount(owners).max(initial=-1)) + 2)
        weights, voted = self.tally.padded(len(nodes), lanes)
        return WalkTables(columns.astype(np.int64), nodes, roots.astype(np.int32), depth, weights, voted)

    def _walk(self, x: np.ndarray, roots: np.ndarray, has_nan: bool) -> np.ndarray:
        """The leaf that each row reaches in each tree, as [trees, rows]."""
        thresholds, cells = self._thresholds[x.dtype], x.ravel()
        states, row_starts = roots.repeat(len(x)), np.tile(np.arange(len(x)) * x.shape[1], len(roots))
        ends, walking = states, None
        for level in range(1, self._depth + 1):
            places = self._features.take(states, mode="wrap")
            places += row_starts
            values = cells.take(places, mode="wrap")
            passes = values <= thresholds.take(states, mode="wrap")
            if self._has_sets:
                which = np.flatnonzero(self._tests_set.take(states))
                passes[which] = self._members(states[which] * self._radix + self._value_codes(values[which])) >= 0
            if has_nan:
                which = np.flatnonzero(np.isnan(values))
                passes[which] = self._nan_passes[states[which]]
            states += passes
            states = self._next.take(states, mode="wrap")
            if level % _SWEEP_EVERY and level < self._depth:
                continue
            if walking is None:
                ends = states
            else:
                ends[walking] = states
            if level + 1 < self._depth:
                unfinished = self._is_branch.take(states, mode="wrap")
                if np.count_nonzero(unfinished) < 0.7 * len(states):
                    which = np.flatnonzero(unfinished)
                    states, row_starts = states.take(which), row_starts.take(which)
                    walking = which if walking is None else walking.take(which)
                    if not which.size:
                        break
        return (ends >> 1).reshape(len(roots), len(x))


class _Tally:
    """Combines the leaves' weights over the trees. Under MIN and MAX, NaN stands for no vote."""

    def __init__(self, votes: Votes, leaf: np.ndarray, targets: int, aggregate: str, trees: int) -> None:
        _check_range(votes.leaves, len(leaf), "a weight belongs to a leaf that does not exist")
        _check_range(votes.targets, targets, f"a weight belongs to none of the {targets} targets")
        self.targets, self.divisor = targets, max(trees, 1) if aggregate == "AVERAGE" else 1
        self.combine: np.ufunc = {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate, np.add)
        self._nothing = 0.0 if self.combine is np.add else np.nan
        # In a boosted ensemble each leaf votes for one target, and a table of every target would be nearly all zeros.
        single = targets > 1 and self.combine is np.add and np.bincount(votes.leaves).max(initial=0) <= 1
        self._targets = np.zeros(len(leaf), np.intp) if single else None
        self._weights = memory.empty((len(leaf), 1 if single else targets), FLOAT64)
        self._weights[...] = self._nothing
        cells = votes.leaves if single else votes.leaves * targets + votes.targets
        self.combine.at(self._weights.ravel(), cells, votes.weights.astype(FLOAT64))
        if self._targets is not None:
            self._targets[votes.leaves] = votes.targets

    def padded(self, nodes: int, lanes: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The weights and their targets, for more nodes."""
        count, width = self._weights.shape
        weights = np.pad(
            self._weights, [(0, nodes - count), (0, -width % lanes * (width > 1))], constant_values=self._nothing
        )
        return weights, None if self._targets is None else np.pad(self._targets, (0, nodes - count)).astype(np.int32)

    def start(self, totals: np.ndarray) -> None:
        totals[...] = self._nothing

    def add(self, totals: np.ndarray, leaves: np.ndarray) -> None:
        if self._targets is not None:
            cells = self._targets.take(leaves) + np.arange(0, totals.size, self.targets)
            totals += np.bincount(cells.ravel(), self._weights.take(leaves).ravel(), totals.size).reshape(totals.shape)
            return
        step = max(1, _WALKS // totals.size)
        for first in range(0, len(leaves), step):
            weights = self._weights.take(leaves[first : first + step], axis=0, mode="wrap")
            self.combine(totals, self.combine.reduce(weights, axis=0), out=totals)

    def finish(self, totals: np.ndarray) -> None:
        if self.combine is np.add:
            totals /= self.divisor
        else:
            totals[np.isnan(totals)] = 0


def _check_range(numbers: np.ndarray, count: int, message: str) -> None:
    if ((numbers < 0) | (numbers >= count)).any():
        raise Error(message)


def _depth(children: np.ndarray, leaf: np.ndarray) -> int:
    """The most tests on any path. Nodes are peeled off once their parents are, which leaves only cycles."""
    parents = np.bincount(children[~leaf].ravel(), minlength=len(leaf))
    level, depth = np.flatnonzero((parents == 0) & ~leaf), 0
    while level.size:
        reached, counts = np.unique(children[level], return_counts=True)
        parents[reached] -= counts
        level, depth = reached[(parents[reached] == 0) & ~leaf[reached]], depth + 1
    if parents.any():
        raise Error("a tree's branches form a cycle")
    return depth


def _inclusive_thresholds(thresholds: np.ndarray, strict: np.ndarray | bool) -> dict[np.dtype, np.ndarray]:
    """For each dtype of X, the largest value that passes each test."""
    given = thresholds.astype(FLOAT64)
    with np.errstate(all="ignore"):
        wide = np.where(strict, np.where(given == -np.inf, np.nan, np.nextafter(given, -np.inf)), given)
        narrow = wide.astype(FLOAT32)
        narrow = np.where(narrow > wide, np.nextafter(narrow, np.float32(-np.inf)), narrow)
    return {FLOAT64: wide, FLOAT32: narrow}
