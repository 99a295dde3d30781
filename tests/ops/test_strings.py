import io
import sys

import numpy as np
import pytest
from PIL import Image

import opruntime
from tests.support import assert_matches_onnxruntime, run

TEXT = np.array([["a b  c", "", "Über-x-y"], ["12", "٣", "Mon"]], object)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x: b.StringConcat(x, TEXT[0]),
        lambda b, x: b.StringSplit(x),
        lambda b, x: b.StringSplit(x[:, 2], delimiter="-", maxsplit=1),
        lambda b, x: b.RegexFullMatch(x, pattern=r"\d+|\p{Lu}[[:alpha:]]*"),
    ],
)
def test_string_operators_match_onnxruntime(function):
    assert_matches_onnxruntime(function, TEXT)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"stopwords": ["MON"], "case_change_action": "UPPER"}, ["ÜBER", ""]),
        ({"stopwords": ["MON"], "is_case_sensitive": 1}, ["Mon", "über", ""]),
        ({"stopwords": ["mon", "Über", ""]}, [""]),
    ],
)
def test_string_normalizer(attributes, expected):
    words = np.array([["Mon", "über", ""]], object)
    assert run(lambda b, x: b.StringNormalizer(x, **attributes), words).tolist() == [expected]


def test_a_bad_pattern_is_reported_at_the_call():
    with pytest.raises(opruntime.Error, match="not valid RE2"):
        opruntime.Builder().RegexFullMatch(TEXT, pattern="(a")


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 3, 0), (2, 3, 2), (1, 1, 5)])
def test_ngram_counts_match_onnxruntime(mode, shortest, longest, skips):
    def count(b, x):
        return b.TfIdfVectorizer(
            x,
            mode=mode,
            min_gram_length=shortest,
            max_gram_length=longest,
            max_skip_count=skips,
            pool_int64s=[1, 3, 1, 2, 2, 2, 3, 0, 1, 2, 0, 3, 3, 1],
            ngram_counts=[0, 2, 8],
            ngram_indexes=[6, 0, 2, 1, 4, 3, 5],
            weights=[1.5, 2, 3, 4, 5, 6, 7],
        )

    assert_matches_onnxruntime(count, np.random.default_rng(0).integers(0, 5, (4, 60)))


def decode(data, pixel_format="RGB"):
    return run(lambda b, x: b.ImageDecoder(x, pixel_format=pixel_format), np.frombuffer(data, np.uint8))


def test_images_decode_to_the_format_asked_for():
    file = io.BytesIO()
    Image.new("RGBA", (3, 2), (255, 0, 10, 128)).save(file, "PNG")
    assert decode(file.getvalue(), "BGR").tolist() == [[[10, 0, 255]] * 3] * 2
    assert decode(file.getvalue(), "Grayscale").tolist() == [[[77]] * 3] * 2
    assert decode(b"no image").shape == (0, 0, 3)


def test_a_missing_pillow_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(opruntime.Error, match=r"opruntime\[image\]"):
        decode(b"no image")


def test_splitting_at_whitespace_strips_the_last_piece():
    assert_matches_onnxruntime(lambda b, x: b.StringSplit(x, maxsplit=1), np.array([" a b  c ", "d ", ""], object))
