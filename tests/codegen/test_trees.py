"""Tree ensembles as generated code, against the NumPy tier."""

import numpy as np
import pytest

from tests.codegen.generated import agree, integers

pytestmark = pytest.mark.usefixtures("generated")

VALUES = np.array([-np.inf, -1, 0, 0.1, 1, 2, np.inf])


def rows(count, dtype):
    return np.append(VALUES, np.nan)[integers(0, 8, count, 5)].astype(dtype)


@pytest.mark.parametrize(
    ("trees", "targets", "aggregate", "dtype"),
    [(1, 1, 1, np.float32), (9, 3, 0, np.float64), (17, 5, 2, np.float32), (8, 1, 3, np.float32)],
)
def test_every_kind_of_test_with_missing_values(trees, targets, aggregate, dtype):
    rng, count = np.random.default_rng(trees), 60
    modes = rng.integers(0, 7, count).astype(np.uint8)
    attributes = {
        "nodes_modes": modes,
        "nodes_featureids": rng.integers(0, 5, count).tolist(),
        "nodes_splits": rng.choice(VALUES[1:], count).astype(dtype),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, count).tolist(),
        "membership_values": np.concatenate([[*rng.choice(VALUES, 3), np.nan] for _ in modes[modes == 6]]).astype(
            dtype
        ),
        "leaf_targetids": rng.integers(0, targets, count).tolist(),
        "leaf_weights": rng.standard_normal(count).astype(dtype),
        "tree_roots": list(range(trees)),
    }
    for side in ("true", "false"):
        children = np.arange(count) + rng.integers(1, 20, count)
        attributes |= {
            f"nodes_{side}nodeids": (children % count).tolist(),
            f"nodes_{side}leafs": (children // count).tolist(),
        }
    for x in (rows(1, dtype), rows(300, dtype)):
        agree(
            lambda b, x: b.TreeEnsemble(x, n_targets=targets, aggregate_function=aggregate, **attributes),
            x,
            tolerance=1e-6,
            dynamic=[True],
        )


@pytest.mark.parametrize(("voted", "transform"), [([0, 0], "NONE"), ([1, 1], "LOGISTIC"), ([0, 1, 2, 2, 4], "SOFTMAX")])
def test_classifiers(voted, transform):
    attributes = {
        "nodes_treeids": [0] * 3,
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [4, 0, 0],
        "nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"],
        "nodes_values": [1.0, 0, 0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "class_treeids": [0] * len(voted),
        "class_nodeids": [1, 2, 1, 2, 1][: len(voted)],
        "class_ids": voted,
        "class_weights": [0.2, 0.7, 0.9, 0.1, 0.3][: len(voted)],
        "classlabels_int64s": list(range(10, 10 + len(voted))),
        "base_values": [0.125],
    }
    agree(
        lambda b, x: b.TreeEnsembleClassifier(x, post_transform=transform, **attributes),
        rows(99, np.float32),
        tolerance=1e-6,
    )
