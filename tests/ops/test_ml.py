import numpy as np
import pytest

import opruntime
from opruntime.ir import MapType, TensorType
from tests.support import (
    assert_close,
    assert_differentiates,
    assert_exports,
    assert_matches_onnxruntime,
    make_graph,
    normal,
    run,
    run_graph,
)

X = normal(9, 3, dtype=np.float32)
WITH_GAPS = np.where(X > 0.8, np.nan, X.round())
WORDS = np.array([["a", "b"], ["z", "a"]], object)
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def node(name, **attributes):
    return lambda b, *inputs: getattr(b, name)(*inputs, **attributes)


def floats(count):
    return normal(count, dtype=np.float32).tolist()


def stumps(prefix, modes=("BRANCH_LEQ", "BRANCH_GT"), ids=(0, 1, 2, 0), weights=(0.3, -0.5, 0.25, 0.5), **changes):
    """Two trees of one test each."""
    return {
        "nodes_treeids": [0, 0, 0, 5, 5, 5],
        "nodes_nodeids": [0, 1, 2, 0, 1, 2],
        "nodes_featureids": [0, 0, 0, 2, 0, 0],
        "nodes_values": [0.0] * 6,
        "nodes_modes": [modes[0], "LEAF", "LEAF", modes[1], "LEAF", "LEAF"],
        "nodes_truenodeids": [1, 0, 0, 2, 0, 0],
        "nodes_falsenodeids": [2, 0, 0, 1, 0, 0],
        f"{prefix}_treeids": [0, 0, 5, 5],
        f"{prefix}_nodeids": [1, 2, 1, 2],
        f"{prefix}_ids": ids,
        f"{prefix}_weights": weights,
        **changes,
    }


def linear_classifier(targets, labels="abc", **attributes):
    return node(
        "LinearClassifier",
        coefficients=floats(3 * targets),
        intercepts=floats(targets),
        classlabels_strings=list(labels),
        **attributes,
    )


def svc(classes, **attributes):
    pairs = classes * (classes - 1) // 2
    return node(
        "SVMClassifier",
        classlabels_ints=range(4, 4 + classes),
        vectors_per_class=[2] * classes,
        support_vectors=floats(6 * classes),
        coefficients=floats(2 * classes * (classes - 1)),
        rho=floats(pairs),
        kernel_params=[0.3, 0.5, 3],
        **attributes,
    )


def tree_classifier(labels, post_transform="NONE", **changes):
    return node(
        "TreeEnsembleClassifier", classlabels_int64s=labels, post_transform=post_transform, **stumps("class", **changes)
    )


CASES = {
    "scaler": (node("Scaler", offset=[1, 2, 3], scale=[2, 3, 4]), X),
    "binarizer": (node("Binarizer", threshold=0.5), X),
    "imputer": (node("Imputer", imputed_value_floats=[7, 8, 9], replaced_value_float=np.nan), WITH_GAPS),
    **{f"{norm} norm": (node("Normalizer", norm=norm), X.round()) for norm in ["MAX", "L1", "L2"]},
    "extractor": (node("ArrayFeatureExtractor"), X[0], np.array([[2, 0], [0, 1]])),
    "feature vectorizer": (node("FeatureVectorizer", inputdimensions=[2, 4]), X, X),
    "one-hot strings": (node("OneHotEncoder", cats_strings=["b", "a"]), WORDS),
    "one-hot floats": (node("OneHotEncoder", cats_int64s=[1, 0]), X),
    "category mapper": (node("CategoryMapper", cats_strings=["b", "a"], cats_int64s=[4, 2]), WORDS),
    "label encoder": (node("LabelEncoder", keys_floats=[np.nan, 0], values_strings=["gap", "zero"]), WITH_GAPS),
    "linear regressor": (node("LinearRegressor", coefficients=floats(6), intercepts=[1, 2], targets=2), X),
    "probit": (node("LinearRegressor", coefficients=[0.1] * 3, intercepts=[0.5], post_transform="PROBIT"), X),
    **{f"linear {name}": (linear_classifier(3, post_transform=name), X) for name in TRANSFORMS},
    **{f"linear binary {name}": (linear_classifier(1, "ab", post_transform=name), X) for name in TRANSFORMS},
    **{f"svc {kernel}": (svc(4, kernel_type=kernel), X) for kernel in ["LINEAR", "POLY", "RBF", "SIGMOID"]},
    **{f"svc binary {name}": (svc(2, post_transform=name), X) for name in TRANSFORMS},
    "svc probabilities": (svc(3, prob_a=[-1, -2, -1], prob_b=floats(3)), X),
    "linear svc": (
        node("SVMClassifier", coefficients=floats(9), rho=[1], classlabels_ints=[1, 2, 3], kernel_params=[0] * 3),
        X,
    ),
    "one-class svm": (node("SVMRegressor", coefficients=floats(3), rho=[0.1], one_class=1, kernel_params=[0] * 3), X),
    **{f"trees {name}": (tree_classifier([3, 4, 5], name, base_values=[0.1, 0, 0]), X) for name in TRANSFORMS},
    **{
        f"trees margin {name}": (tree_classifier([3, 4], name, ids=[0] * 4, base_values=[0.1]), X)
        for name in TRANSFORMS
    },
    **{
        f"trees shares {name}": (tree_classifier([3, 4], name, ids=[0] * 4, weights=[0.1, 0.3, 0.05, 0.45]), X)
        for name in TRANSFORMS
    },
    "one target logistic": (
        node("TreeEnsembleRegressor", n_targets=1, post_transform="LOGISTIC", **stumps("target", ids=[0] * 4)),
        X,
    ),
    "one linear logistic": (
        node("LinearRegressor", coefficients=[0.1] * 3, intercepts=[0.5], post_transform="LOGISTIC"),
        X,
    ),
    "one svr logistic": (
        node("SVMRegressor", coefficients=floats(3), rho=[0.1], post_transform="LOGISTIC", kernel_params=[0] * 3),
        X,
    ),
    **{
        f"trees {how}": (node("TreeEnsembleRegressor", n_targets=3, aggregate_function=how, **stumps("target")), X)
        for how in ["AVERAGE", "SUM", "MIN", "MAX"]
    },
}


@pytest.mark.parametrize("case", CASES)
def test_operators_match_onnxruntime(case):
    assert_matches_onnxruntime(*CASES[case])


def test_two_classes_with_scores_of_their_own_are_labelled_by_the_larger():
    labels, scores = run(tree_classifier([3, 4], ids=[0, 1, 0, 1], weights=[0.1, 0.3, 0.5, 0.2]), X[:3])
    assert labels.tolist() == [3, 3, 4]
    assert_close(scores, [[0.6, 0], [0.5, 0.3], [0.1, 0.2]])


@pytest.mark.parametrize("missing", [0, 1])
@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
def test_every_comparison_at_its_threshold_and_on_missing_values(mode, missing):
    trees = stumps("target", [f"BRANCH_{mode}", "BRANCH_LT"], nodes_missing_value_tracks_true=[missing] * 6)
    assert_matches_onnxruntime(node("TreeEnsembleRegressor", n_targets=3, **trees), WITH_GAPS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0, 2, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [7, 0, 0, 1, 0, 0]}, "does not exist"),
        ({"nodes_nodeids": [0, 1, 1, 0, 1, 2]}, "same id"),
        ({"nodes_featureids": [3, 0, 0, 2, 0, 0]}, "read 4 features"),
        ({"nodes_featureids": [-1, 0, 0, 2, 0, 0]}, "out of range"),
        ({"nodes_values": [0.0]}, "equally long"),
        ({"ids": [0, 1, 2, 3]}, "none of the 3 targets"),
    ],
)
def test_broken_trees_are_refused(changes, message):
    with pytest.raises(opruntime.Error, match=message):
        run(node("TreeEnsembleRegressor", n_targets=3, **stumps("target", **changes)), X)


@pytest.mark.parametrize(
    ("function", "feed"),
    [
        (node("DictVectorizer", string_vocabulary=["b", "c", "a"]), {"a": 1.5, "b": 2.0, "z": 3.0}),
        (node("CastMap", cast_to="TO_INT64"), {5: 1.5, 2: -2.5}),
        (node("CastMap", cast_to="TO_STRING", map_form="SPARSE", max_map=4), {5: 1.5, 2: -2.5}),
    ],
)
def test_maps_become_tensors(function, feed):
    b = opruntime.Builder()
    key = np.dtype(object if "a" in feed else np.int64)
    assert_exports(b.build(y=function(b, b.input("x", MapType(key, TensorType(np.float32, []))))), {"x": feed})


def test_zip_map_gives_python_values():
    rows = run(node("ZipMap", classlabels_int64s=[7, 3]), np.array([[0.25, 0.75]], np.float32))
    assert rows == [{7: 0.25, 3: 0.75}]
    assert [(type(key), type(value)) for key, value in rows[0].items()] == [(int, float)] * 2


def test_an_unknown_category_can_be_an_error():
    with pytest.raises(opruntime.Error, match="'z' is not one of its categories"):
        run(node("OneHotEncoder", cats_strings=["b", "a"], zeros=0), WORDS)


EXACT_GRADIENT_CASES = {
    "imputer": (node("Imputer", imputed_value_floats=[7.0], replaced_value_float=5.0), normal(4, 3)),
    "extractor": (node("ArrayFeatureExtractor"), normal(4, 3), np.array([2, 0, 2])),
}
# These round to float32 whatever they are given, so their finite differences need a long step.
FLOAT32_GRADIENT_CASES = ["scaler", "L2 norm", "feature vectorizer", "linear regressor", "linear SOFTMAX"]
GRADIENT_CASES = {**EXACT_GRADIENT_CASES, **{case: CASES[case] for case in FLOAT32_GRADIENT_CASES}}


@pytest.mark.parametrize("case", EXACT_GRADIENT_CASES)
def test_gradients(case):
    assert_differentiates(*GRADIENT_CASES[case])


@pytest.mark.parametrize("case", FLOAT32_GRADIENT_CASES)
def test_float32_gradients(case):
    function, *arrays = GRADIENT_CASES[case]
    graph, feeds = make_graph(function, *(X for _ in arrays))
    backward = opruntime.grad(graph, {graph.outputs[-1].name: "dy"}, ["x0"])
    dy, direction = (
        normal(*graph.outputs[-1].shape, dtype=np.float32, seed=1),
        normal(*X.shape, dtype=np.float32, seed=2),
    )
    ahead, behind = (run_graph(graph, {**feeds, "x0": X + step * direction})[-1] for step in (3e-3, -3e-3))
    exact = np.sum(run_graph(backward, {**feeds, "dy": dy})[-1] * direction)
    assert_close(exact, np.sum((ahead - behind) * dy) / 6e-3, 2e-3)
    assert_exports(backward, {**feeds, "dy": dy})
