"""TfIdfVectorizer: counting a vocabulary's n-grams in rows of tokens."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Dim, NoGradient, TensorType, Value, register
from opruntime.ir.types import STRING
from opruntime.kernels import memory
from opruntime.kernels.lookup import KeyIndex


class _Grams:
    """The n-grams of one length, as a tree of prefixes: a prefix's number and the next token give the next prefix's."""

    def __init__(self, tokens: np.ndarray, columns: np.ndarray, vocabulary_size: int) -> None:
        self._radix, self._columns = vocabulary_size + 1, columns
        self._levels: list[KeyIndex] = []
        prefixes = tokens[:, 0]
        for following in tokens.T[1:]:
            keys = self._key(prefixes, following)
            self._levels.append(KeyIndex(keys))
            prefixes = self._levels[-1](keys)
        self._rows = np.full(max(vocabulary_size, len(tokens)), -1)
        self._rows[prefixes] = np.arange(len(tokens))

    def _key(self, prefixes: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return prefixes * self._radix + tokens + 1

    def find(self, tokens: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
        """The row and the output column of each occurrence, with its tokens `stride` apart."""
        cells, length = tokens.ravel(), tokens.shape[1]
        may_start = tokens >= 0
        may_start[:, max(length - stride * len(self._levels), 0) :] = False
        places = np.flatnonzero(may_start)
        prefixes = cells.take(places)
        for level in self._levels:
            places = places + stride
            prefixes = level(self._key(prefixes, cells.take(places)))
            known = np.flatnonzero(prefixes >= 0)
            places, prefixes = places.take(known), prefixes.take(known)
        grams = self._rows.take(prefixes)
        known = np.flatnonzero(grams >= 0)
        return places.take(known) // max(length, 1), self._columns.take(grams.take(known))


def _output_shape(shape: Sequence[Dim], columns: int) -> tuple[Any, ...]:
    if len(shape) not in (1, 2):
        raise Error("X must be [tokens] or [rows, tokens]")
    return (*shape[:-1], columns)


def _pool_sections(attributes: Mapping[str, Any]) -> dict[int, slice]:
    """Where the n-grams of each length lie in the pool."""
    pool = attributes["pool_strings"] or attributes["pool_int64s"] or ()
    bounds = [*attributes["ngram_counts"], len(pool)]
    sections = {length: slice(*ends) for length, ends in enumerate(itertools.pairwise(bounds), 1)}
    if any(not 0 <= each.start <= each.stop or (each.stop - each.start) % n for n, each in sections.items()):
        raise Error("ngram_counts must divide the pool into whole 1-grams, 2-grams and so on")
    count, columns = sum((each.stop - each.start) // n for n, each in sections.items()), attributes["ngram_indexes"]
    if not columns or len(columns) < count or min(columns) < 0 or len(attributes["weights"] or columns) != len(columns):
        raise Error(f"ngram_indexes needs a column, and weights a weight, for each of the {count} n-grams")
    if not 1 <= attributes["min_gram_length"] <= attributes["max_gram_length"] or attributes["max_skip_count"] < 0:
        raise Error("it needs 1 <= min_gram_length <= max_gram_length and max_skip_count >= 0")
    return sections


def _infer(x: Value, **attributes: Any) -> TensorType:
    _pool_sections(attributes)
    if (x.dtype == STRING) != bool(attributes["pool_strings"]):
        raise Error("strings need pool_strings, and integers need pool_int64s")
    return TensorType(np.float32, _output_shape(x.dims, max(attributes["ngram_indexes"]) + 1))


def _prepare(**attributes: Any) -> Callable[..., np.ndarray]:
    strings, mode = attributes["pool_strings"], attributes["mode"]
    pool = np.array(strings, STRING) if strings else np.array(attributes["pool_int64s"] or (), np.int64)
    vocabulary, columns = KeyIndex(pool), np.array(attributes["ngram_indexes"])
    width, tables, first = int(columns.max()) + 1, {}, 0
    for length, section in _pool_sections(attributes).items():
        tokens = vocabulary(pool[section]).reshape(-1, length)
        if tokens.size and attributes["min_gram_length"] <= length <= attributes["max_gram_length"]:
            tables[length] = _Grams(tokens, columns[first : first + len(tokens)], len(pool))
        first += len(tokens)
    weights = memory.zeros([width], np.float32) + 1
    if attributes["weights"] and mode != "TF":
        weights[columns] = attributes["weights"]

    def vectorize(x: np.ndarray) -> np.ndarray:
        out = memory.zeros(_output_shape(x.shape, width), np.float32)
        tokens = vocabulary(np.atleast_2d(x))
        found = [np.zeros(0, np.intp)]
        for length, table in tables.items():
            widest = 1 if length == 1 else min(attributes["max_skip_count"] + 1, tokens.shape[1])
            for stride in range(1, widest + 1):
                rows, places = table.find(tokens, stride)
                found.append(rows * width + places)
        cells, counts = np.unique(np.concatenate(found), return_counts=True)
        out.reshape(-1)[cells] = weights[cells % width] * (1 if mode == "IDF" else counts)
        return out

    return vectorize


register(
    "TfIdfVectorizer",
    attributes={"mode": Attribute("string", required=True, choices=("TF", "IDF", "TFIDF"))},
    infer=_infer,
    prepare=_prepare,
    gradient=NoGradient("it counts tokens", zero=True),
)
