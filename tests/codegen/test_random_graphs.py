"""Generated code against the NumPy tier on random graphs. `python -m tests.codegen.random_graphs` runs many more."""

import collections

import pytest

from tests.codegen.random_graphs import check_graph


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_the_tiers_agree(first):
    tally = collections.Counter()
    for seed in range(first, first + 30):
        check_graph(seed, 8, tally)
    # Agreement means nothing if the cases were refused, excused, or run on the NumPy tier twice.
    assert tally["refused by both tiers"] < tally["cases"] / 4
    assert tally["ill-conditioned"] < tally["cases"] / 10
    assert tally["runs on the reference plan"] < tally["cases"] / 10
    assert tally["native calls"] > tally["cases"] / 2
