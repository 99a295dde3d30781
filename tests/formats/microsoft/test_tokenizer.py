"""Tokenizer against ONNX Runtime, and a text pipeline against scikit-learn."""

import numpy as np
import pytest
import skl2onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import TfidfVectorizer

import opruntime
from tests.formats.microsoft.nodes import Draws, assert_as_onnxruntime, vendor_node
from tests.formats.models import run
from tests.support import assert_close, run_onnxruntime

FIXED = [[" "], [" ", r"\.", "[,;]"], ["ab", r"\s+"], r"\S+", "[^ ,]+"]
PATTERNS = ["[a-zA-Z0-9_]+", r"\b\w\w+\b", "a|ab|abb", r"\pL+", "^a+|b$", "a*", "z+", ".", [""], ["a+b?", " "], [r"\W"]]


def nodes(pattern):
    for seed in range(4):
        d = Draws(seed)
        shape, letters = d.pick((4,), (2, 3)), list("aaabbé名 ,;.\n") if seed else ["", " "]
        texts = ["".join(d.rng.choice(letters, d.pick(0, 5, 30))) for _ in range(np.prod(shape))]
        attributes = {"tokenexp" if isinstance(pattern, str) else "separators": pattern, "pad_value": "#"}
        attributes |= {"mark": seed < 2, "mincharnum": 1 if pattern in (".", [""]) else 1 + seed % 2}
        yield vendor_node("Tokenizer", [np.array(texts, object).reshape(shape)], attributes)


@pytest.mark.parametrize("pattern", FIXED, ids=str)
def test_fixed_separators_run_and_export(pattern):
    for model, feeds in nodes(pattern):
        assert_as_onnxruntime(model, feeds)


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_patterns_take_the_longest_match(pattern):
    for model, feeds in nodes(pattern):
        assert_close(run(model, **feeds), run_onnxruntime(model, feeds))
    with pytest.raises(opruntime.Error, match="ONNX splits text only at fixed strings"):
        opruntime.to_onnx(opruntime.load(model))


def test_a_search_that_keeps_failing_does_not_start_over():
    attributes = {"tokenexp": "a*b|a", "mark": 0, "mincharnum": 1, "pad_value": ""}
    model, feeds = vendor_node("Tokenizer", [np.array(["a" * 50_000], object)], attributes)
    assert run(model, **feeds)[0].shape == (1, 50_000)


def test_a_text_pipeline_runs_from_its_text():
    texts = ["the cat sat on the mat", "dogs, and cats; and the rest", "nothing sat here"]
    pipeline = TfidfVectorizer(ngram_range=(1, 2)).fit(texts)
    model = skl2onnx.convert_sklearn(pipeline, initial_types=[("text", StringTensorType([None]))])
    assert_close(run(model, text=np.array(texts, object))[0], pipeline.transform(texts).toarray())
