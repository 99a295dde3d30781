"""RegexFullMatch has RE2's meaning. ONNX Runtime, which uses RE2, is the oracle."""

import itertools
import random

import numpy as np
import pytest

import opruntime
from tests.support import assert_matches_onnxruntime, run

LETTERS = "abK\u212a1_ \n-éΣς漢"
TEXTS = np.array(["".join(t) for n in range(4) for t in itertools.product(LETTERS, repeat=n)], object)
PIECES = r"""
    a b k . ^ $ \b \B \A \z \d \W \s \pL \p{Lu} \P{Ll} \p{^Greek} \p{Han} \x61 \x{3c3} \141 \n \- \Q-\E \C (?i)k (?s).
    (?m)^ (?m:$) (?i:σ) (?i:[^k]) [a-k] [^a] []a-] [[:alpha:]\d] [[:^upper:]] (a|) (?P<n>a|b1) (a*)* {,2}
""".split()  # noqa: SIM905


def match(pattern, *texts):
    return run(lambda b, x: b.RegexFullMatch(x, pattern=pattern), np.array(texts, object)).tolist()


def test_random_patterns_match_as_in_onnxruntime():
    rng = random.Random(0)
    counts = ["", "", "", "*", "+?", "?", "{2}", "{1,2}", "{2,}", "|"]
    patterns = ["".join(f"(?:{piece}){rng.choice(counts)}" for piece in rng.sample(PIECES, 3)) for _ in range(60)]
    assert_matches_onnxruntime(lambda b, x: [b.RegexFullMatch(x, pattern=p) for p in PIECES + patterns], TEXTS)


@pytest.mark.parametrize(
    "pattern",
    ["(a", "a)", "[a", "*", "a**", "a{2,1}", "a{1001}", r"(a)\1", "(?=a)", "[b-a]", r"\p{Elvish}", "[[:x:]]", "a\\"],
)
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(opruntime.Error, match="not valid RE2"):
        match(pattern, "a")


@pytest.mark.parametrize(
    "pattern", ["(((a{1000}){1000}){1000})", "(((){1000}){1000}){1000}", "(" * 5000 + ")" * 5000], ids=len
)
def test_a_pattern_that_is_too_large_is_refused(pattern, monkeypatch):
    monkeypatch.setattr("opruntime.kernels.regular_expressions.automaton._MOST_STATES", 5000)
    with pytest.raises(opruntime.Error, match=r"states|nested"):
        match(pattern, "a")


def test_a_pattern_that_defeats_backtracking_is_matched():
    assert match("(a+)+b|(a|aa)*", "a" * 100_000, "a" * 100_000 + "c") == [True, False]


def test_a_pattern_with_more_sets_of_states_than_are_kept_is_matched(monkeypatch):
    monkeypatch.setattr("opruntime.kernels.regular_expressions.automaton._MOST_KEPT", 200)
    texts = ["".join(random.Random(seed).choices("ab", k=300)) for seed in range(10)]
    assert match("[ab]*a[ab]{20}", *texts) == [text[-21] == "a" for text in texts]
