"""Operators on strings, which are object arrays of str."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Dim, NoGradient, TensorType, Value, dims, register, shapes
from opruntime.ir.types import STRING
from opruntime.kernels import memory
from opruntime.kernels.regular_expressions import Automaton

_TEXT = NoGradient("it works on strings", zero=True)


def _concat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.add(x, y, out=memory.empty(np.broadcast_shapes(x.shape, y.shape), STRING))


register(
    "StringConcat",
    infer=lambda x, y: TensorType(STRING, shapes.broadcast(x.dims, y.dims)),
    kernel=_concat,
    gradient=_TEXT,
)


def _split(x: np.ndarray, *, delimiter: str | None, maxsplit: int | None) -> tuple[np.ndarray, np.ndarray]:
    pieces: list[str] = []  # one flat list, since many small ones keep the garbage collector busy
    ends = [0]
    most = -1 if maxsplit is None else maxsplit
    for text in x.ravel().tolist():
        pieces += text.split(delimiter, most) if delimiter else text.rstrip().split(None, most)
        ends.append(len(pieces))
    counts = np.diff(np.array(ends, np.int64)).reshape(x.shape)
    out = memory.empty((*x.shape, counts.max(initial=0)), STRING)
    out[...] = ""
    out[np.arange(out.shape[-1]) < counts[..., None]] = np.fromiter(pieces, STRING, len(pieces))
    return out, counts


register(
    "StringSplit",
    infer=lambda x, **_: (TensorType(STRING, [*x.dims, None]), TensorType(np.int64, x.dims)),
    kernel=_split,
    gradient=_TEXT,
)

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def _check_one_row(shape: Sequence[Dim]) -> None:
    if len(shape) not in (1, 2) or (len(shape) == 2 and dims.differ(shape[0], 1)):
        raise Error("X must be [C] or [1, C]")


def _infer_normalizer(x: Value, *, stopwords: Sequence[str] | None, **_: object) -> TensorType:
    _check_one_row(x.dims)
    return TensorType(STRING, [*x.dims[:-1], None if stopwords else dims.maximum(x.dims[-1], 1)])


def _prepare_normalizer(
    *, stopwords: Sequence[str] | None, is_case_sensitive: int, case_change_action: str, locale: str | None
) -> Callable[..., np.ndarray]:
    """Case follows Unicode's rules whatever the locale, so that a model gives the same text on every machine."""
    comparable, change = _CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"], _CASE_CHANGES[case_change_action]
    dropped = frozenset(map(comparable, stopwords or ()))

    def normalize(x: np.ndarray) -> np.ndarray:
        _check_one_row(x.shape)
        kept = [change(text) for text in x.flat if not dropped or comparable(text) not in dropped]
        return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1)

    return normalize


register(
    "StringNormalizer",
    attributes={"case_change_action": Attribute("string", "NONE", choices=tuple(_CASE_CHANGES))},
    infer=_infer_normalizer,
    prepare=_prepare_normalizer,
    gradient=_TEXT,
)


@functools.lru_cache(maxsize=32)
def _compile(pattern: str | None) -> Automaton:
    try:
        return Automaton(pattern or "")
    except Error as error:
        raise Error(f"pattern {pattern!r:.80} is not valid RE2 syntax: {error}") from None


def _infer_match(x: Value, *, pattern: str | None) -> TensorType:
    _compile(pattern)
    return TensorType(np.bool_, x.dims)


def _match(x: np.ndarray, *, pattern: str | None) -> np.ndarray:
    texts = x.ravel().tolist()
    matching = set(filter(_compile(pattern).matches, set(texts)))
    return np.fromiter(map(matching.__contains__, texts), bool, x.size).reshape(x.shape)


register("RegexFullMatch", infer=_infer_match, kernel=_match, gradient=_TEXT)
