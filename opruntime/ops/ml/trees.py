"""TreeEnsemble, and the deprecated TreeEnsembleRegressor and TreeEnsembleClassifier that exporters still write."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Node, NoGradient, TensorType, Value, dims
from opruntime.ir.types import FLOAT32, FLOAT64, INT64
from opruntime.kernels.forest import Forest, Mode, Nodes, Votes
from opruntime.kernels.lookup import KeyIndex
from opruntime.ops.ml.common import as_rows, batch_rows, register_ml, rows_and_features, strings_or_integers
from opruntime.ops.ml.scores import POST_TRANSFORM, TRANSFORMS, build_transform, for_binary, for_columns, transform

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in the order of TreeEnsemble's numbers
_STEPS = NoGradient("a tree's output is a step function of its features, whose zero gradient would mislead")


def _column(attributes: Mapping[str, Any], name: str, dtype: np.dtype = INT64) -> np.ndarray:
    """A list attribute, or the tensor that may stand for it in double precision."""
    for given in (attributes.get(f"{name}_as_tensor"), attributes[name]):
        if given is not None:
            return np.asarray(given).ravel() if isinstance(given, np.ndarray) else np.array(given, dtype)
    return np.zeros(0, dtype)


def _columns(attributes: Mapping[str, Any], prefix: str, *names: str) -> list[np.ndarray]:
    """Lists that go together. Those named `values` or `weights` hold floats."""
    columns = [_column(attributes, f"{prefix}_{n}", FLOAT32 if n in ("values", "weights") else INT64) for n in names]
    if len({len(column) for column in columns}) > 1:
        raise Error(f"{', '.join(f'{prefix}_{name}' for name in names)} must be equally long")
    return columns


def _missing_is_true(attributes: Mapping[str, Any], count: int) -> np.ndarray:
    flags = _column(attributes, "nodes_missing_value_tracks_true")
    if len(flags) not in (0, count):
        raise Error(f"nodes_missing_value_tracks_true needs an entry for each of the {count} nodes")
    return flags if len(flags) else np.zeros(count, INT64)


def _row_count(x: Value) -> Any:
    return rows_and_features(x.dims)[0] if x.has_rank else dims.unknown()


def _target_count(n_targets: int | None) -> int:
    if n_targets is not None and n_targets < 1:
        raise Error(f"n_targets must be positive, not {n_targets}")
    return n_targets or 1


# TreeEnsemble lists branches and leaves apart, and names each by its position.


def _read_ensemble(attributes: Mapping[str, Any]) -> Forest:
    names = ("modes", "featureids", "splits", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    modes, features, splits, if_true, true_is_leaf, if_false, false_is_leaf = _columns(attributes, "nodes", *names)
    targets, weights = _columns(attributes, "leaf", "targetids", "weights")
    branches = len(modes)
    if ((modes < 0) | (modes >= Mode.LEAF)).any():
        raise Error("nodes_modes must be from 0 to 6")

    def position(ids: np.ndarray, is_leaf: Any) -> np.ndarray:
        """Leaves come after the branches. An id that is out of range stays so."""
        return np.where(ids < 0, -1, np.where(is_leaf, ids + branches, np.where(ids < branches, ids, -1)))

    columns = (features, splits, _missing_is_true(attributes, branches))
    links = (position(if_true, true_is_leaf), position(if_false, false_is_leaf))
    nodes = Nodes(
        np.append(modes, np.full(len(weights), Mode.LEAF)),
        *(np.pad(column, (0, len(weights))) for column in (*columns, *links)),
    )
    return Forest(
        nodes,
        position(_column(attributes, "tree_roots"), False),
        Votes(branches + np.arange(len(weights)), targets, weights),
        _target_count(attributes["n_targets"]),
        _AGGREGATES[attributes["aggregate_function"]],
        _members(modes, _column(attributes, "membership_values", FLOAT64)),
    )


def _prepare_ensemble(*, post_transform: int, **attributes: Any) -> Callable[..., Any]:
    forest = _read_ensemble(attributes)
    return lambda x: transform(forest(as_rows(x)), TRANSFORMS[post_transform]).astype(x.dtype)


def _expand_ensemble(b: Builder, x: Value, *, post_transform: int, **attributes: Any) -> Value:
    return build_transform(b, b.TreeEnsemble(x, **attributes), TRANSFORMS[post_transform])


def _members(modes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each set's values with the node that tests for them. A NaN ends a set."""
    owners, ends = np.flatnonzero(modes == Mode.BRANCH_MEMBER), np.isnan(values)
    if np.count_nonzero(ends[:-1]) + bool(len(values)) != len(owners):
        raise Error(f"membership_values needs a set, ended by NaN, for each of the {len(owners)} membership tests")
    return owners[ends.cumsum()[~ends]], values[~ends]


register_ml(
    "TreeEnsemble",
    attributes={
        "aggregate_function": Attribute("int", 1, choices=tuple(range(len(_AGGREGATES)))),
        "post_transform": Attribute("int", 0, choices=tuple(range(len(TRANSFORMS)))),
    },
    infer=lambda x, *, n_targets, **_: TensorType(x.dtype, [_row_count(x), _target_count(n_targets)]),
    prepare=_prepare_ensemble,
    expand=_expand_ensemble,
    gradient=_STEPS,
    batch=batch_rows,
    searches=True,
)


# The older two list all nodes together, and name each by a tree's id and its own.


def _read_forest(attributes: Mapping[str, Any], prefix: str) -> tuple[Nodes, np.ndarray, Votes]:
    names = ("treeids", "nodeids", "featureids", "values", "truenodeids", "falsenodeids")
    trees, ids, features, thresholds, if_true, if_false = _columns(attributes, "nodes", *names)
    modes = np.array([Mode.__members__.get(mode, -1) for mode in attributes["nodes_modes"] or ()], INT64)
    if len(modes) != len(ids) or np.isin(modes, [-1, Mode.BRANCH_MEMBER]).any():
        raise Error("nodes_modes needs LEAF or a comparison, such as BRANCH_LEQ, for each node")

    tree_code, id_code = KeyIndex(np.unique(trees)), KeyIndex(np.unique(ids))

    def key(tree: np.ndarray, node: np.ndarray) -> np.ndarray:
        return tree_code(tree) * (len(ids) + 1) + id_code(node)

    position = KeyIndex(key(trees, ids))
    if (position(key(trees, ids)) != np.arange(len(ids))).any():
        raise Error("two nodes of one tree have the same id")
    links = (position(key(trees, if_true)), position(key(trees, if_false)))
    nodes = Nodes(modes, features, thresholds, _missing_is_true(attributes, len(ids)), *links)
    roots = np.unique(trees, return_index=True)[1]  # a tree's first node
    voting_trees, leaves, targets, weights = _columns(attributes, prefix, "treeids", "nodeids", "ids", "weights")
    return nodes, roots, Votes(position(key(voting_trees, leaves)), targets, weights)


def _base_values(attributes: Mapping[str, Any], targets: int) -> np.ndarray:
    base = _column(attributes, "base_values", FLOAT32)
    if len(base) not in (0, 1, targets):
        raise Error(f"base_values needs an entry for each of the {targets} targets")
    return base if len(base) else np.zeros(1)


def _read_regressor(attributes: Mapping[str, Any]) -> tuple[Forest, np.ndarray]:
    targets = _target_count(attributes["n_targets"])
    forest = Forest(*_read_forest(attributes, "target"), targets, attributes["aggregate_function"])
    return forest, _base_values(attributes, targets)


def _prepare_regressor(*, post_transform: str, **attributes: Any) -> Callable[..., Any]:
    forest, base = _read_regressor(attributes)
    name = for_columns(post_transform, forest.tally.targets)
    return lambda x: transform((forest(as_rows(x)) + base).astype(FLOAT32), name)


def _expand_regressor(b: Builder, x: Value, *, post_transform: str, **attributes: Any) -> Value:
    name = for_columns(post_transform, _target_count(attributes["n_targets"]))
    return build_transform(b, b.TreeEnsembleRegressor(x, **attributes), name)


def forest_of(node: Node) -> tuple[Forest, np.ndarray]:
    """A TreeEnsemble's or a regressor's trees, and what is added to their scores."""
    try:
        return (_read_ensemble(node.attrs), np.zeros(1)) if "tree_roots" in node.attrs else _read_regressor(node.attrs)
    except Error as error:
        raise node.error(error) from error


register_ml(
    "TreeEnsembleRegressor",
    attributes={
        "aggregate_function": Attribute("string", "SUM", choices=_AGGREGATES),
        "post_transform": POST_TRANSFORM,
    },
    infer=lambda x, *, n_targets, **_: TensorType(FLOAT32, [_row_count(x), _target_count(n_targets)]),
    prepare=_prepare_regressor,
    expand=_expand_regressor,
    gradient=_STEPS,
    batch=batch_rows,
    searches=True,
)


def _infer_classifier(x: Value, **attributes: Any) -> tuple[TensorType, TensorType]:
    labels, rows = strings_or_integers(attributes, "classlabels_strings", "classlabels_int64s"), _row_count(x)
    return TensorType(labels.dtype, [rows]), TensorType(FLOAT32, [rows, len(labels)])


def _is_binary(labels: np.ndarray, voted: np.ndarray) -> bool:
    """Two classes of which only one has weights share one score: the second's probability, or its margin."""
    return len(labels) == 2 and np.unique(voted).tolist() in ([0], [1])


def _expand_classifier(b: Builder, x: Value, *, post_transform: str, **attributes: Any) -> tuple[Value, Value]:
    labels = strings_or_integers(attributes, "classlabels_strings", "classlabels_int64s")
    (voted, weights), base = _columns(attributes, "class", "ids", "weights"), _base_values(attributes, len(labels))
    binary, is_probability = _is_binary(labels, voted), (weights >= 0).all()
    trees = {
        name.replace("class_", "target_"): value
        for name, value in attributes.items()
        if name.startswith(("nodes_", "class_"))
    }
    if binary:
        base, trees["target_ids"] = base[[voted[0] % len(base)]], [0] * len(voted)
    scores = b.TreeEnsembleRegressor(x, n_targets=1 if binary else len(labels), base_values_as_tensor=base, **trees)
    if not binary:
        return b.Gather(labels, b.ArgMax(scores, axis=1, keepdims=0)), build_transform(b, scores, post_transform)
    chosen = b.Gather(labels, b.Cast(scores[:, 0] > (0.5 if is_probability else 0), to=INT64))
    first = 1 - scores if is_probability and post_transform != "LOGISTIC" else -scores
    return chosen, build_transform(b, b.Concat(first, scores, axis=1), for_binary(post_transform))


def _prepare_classifier(*, post_transform: str, **attributes: Any) -> Callable[..., Any]:
    labels = strings_or_integers(attributes, "classlabels_strings", "classlabels_int64s")
    nodes, roots, votes = _read_forest(attributes, "class")
    base = _base_values(attributes, len(labels))
    binary = _is_binary(labels, votes.targets)
    is_probability = (votes.weights >= 0).all()
    if binary:
        base, votes = base[votes.targets[0] % len(base)], Votes(votes.leaves, 0 * votes.targets, votes.weights)
    forest = Forest(nodes, roots, votes, 1 if binary else len(labels), "SUM")

    def classify(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = (forest(as_rows(x)) + base).astype(FLOAT32)
        if not binary:
            return labels[scores.argmax(axis=1)], transform(scores, post_transform)
        chosen = labels.take(scores[:, 0] > (0.5 if is_probability else 0))
        first = 1 - scores if is_probability and post_transform != "LOGISTIC" else -scores
        return chosen, transform(np.hstack([first, scores]), for_binary(post_transform))

    return classify


register_ml(
    "TreeEnsembleClassifier",
    attributes={"post_transform": POST_TRANSFORM},
    infer=_infer_classifier,
    prepare=_prepare_classifier,
    expand=_expand_classifier,
    gradient=_STEPS,
    batch=batch_rows,
    searches=True,
)
