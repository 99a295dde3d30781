"""ONNX Runtime's Tokenizer, which scikit-learn's text pipelines begin with."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, NoGradient, Parameter, Schema, TensorType, Value, register
from opruntime.ir.schema import tensors
from opruntime.ir.types import INT64, STRING
from opruntime.kernels import memory
from opruntime.kernels.tokenising import Pattern, tokenise

_START, _END = "\x02", "\x03"


def _patterns(
    *, tokenexp: str | None, separators: Sequence[str] | None, mincharnum: int, **_: Any
) -> tuple[Pattern | None, list[Pattern]]:
    if bool(tokenexp) == bool(separators):
        raise Error("it needs either the attribute tokenexp or the attribute separators")
    by_character = tokenexp == "." or separators == ("",)
    if mincharnum < 1 or (by_character and mincharnum > 1):
        raise Error(f"mincharnum must be positive, and 1 where each character is a token, not {mincharnum}")
    if by_character:
        return None, []
    return Pattern(tokenexp) if tokenexp else None, list(map(Pattern, separators or ()))


def _infer(x: Value, **attributes: Any) -> TensorType:
    _patterns(**attributes)
    return TensorType(STRING, [*x.dims, None] if x.has_rank else None)


def _prepare(*, mark: int, pad_value: str, **attributes: Any) -> Callable[[np.ndarray], np.ndarray]:
    patterns = _patterns(**attributes)

    def tokenize(x: np.ndarray) -> np.ndarray:
        rows = tokenise(x.ravel().tolist(), *patterns, attributes["mincharnum"])
        if mark and any(rows):
            rows = [[_START, *row, _END] for row in rows]
        counts = np.array(list(map(len, rows)), INT64).reshape(*x.shape, 1)
        y = memory.empty((*x.shape, counts.max(initial=0)), STRING)
        y[...] = pad_value
        y[np.arange(y.shape[-1]) < counts] = np.fromiter(itertools.chain.from_iterable(rows), STRING, counts.sum())
        return y

    return tokenize


_ESCAPED = r"\\[!-/:-@\[-`{-~ ]"
_MEMBERS = rf"(?:[^-\\\[\]^]|{_ESCAPED})+"
_SPACES = "\t\n\f\r "


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def _delimiters(tokenexp: str | None, separators: Sequence[str] | None) -> list[str]:
    """The fixed strings at which the patterns cut."""
    if tokenexp == r"\S+":
        return list(_SPACES)
    if found := re.fullmatch(rf"\[\^({_MEMBERS})\]\+", tokenexp or ""):
        return list(_unescaped(found[1]))
    delimiters: list[str] = []
    for pattern in separators or [tokenexp or ""]:
        if separators and pattern in (r"\s", r"\s+"):
            delimiters += _SPACES
        elif separators and (found := re.fullmatch(rf"\[({_MEMBERS})\]\+?", pattern)):
            delimiters += _unescaped(found[1])
        elif separators and re.fullmatch(rf"(?:[^\\.+*?()|\[\]{{}}^$]|{_ESCAPED})+", pattern):
            delimiters.append(_unescaped(pattern))
        else:
            raise Error(
                f"it cannot be exported, because ONNX splits text only at fixed strings, not by the pattern "
                f"{pattern!r:.80}. Give it `separators` that are plain text, or cut the graph after this node"
            )
    return delimiters


def _export(b: Builder, x: Value, *, mark: int, pad_value: str, mincharnum: int, **patterns: Any) -> Value:
    """Split at each delimiter in turn, then move each text's long enough pieces to the front."""
    pieces = b.Reshape(x, [-1, 1])
    for delimiter in _delimiters(**patterns):
        pieces = b.Flatten(b.StringSplit(pieces, delimiter=delimiter)[0], axis=1)
    blank = b.Expand(np.array("", STRING), b.Concat(b.Shape(pieces, end=1), np.array([1]), axis=0))
    pieces = b.Concat(pieces, blank, axis=1)  # room for the end mark
    kept = b.Cast(b.RegexFullMatch(pieces, pattern=f"(?s).{{{mincharnum},}}"), to=INT64)
    counts = b.ReduceSum(kept, [1])
    most = b.Max(b.ReduceMax(counts, keepdims=0), 0)
    _, order = b.TopK(kept, b.Unsqueeze(most + 1, [0]))
    places = b.Range(0, most + 1, 1)
    tokens = b.Where(places < counts, b.GatherElements(pieces, order, axis=1), np.array(pad_value, STRING))
    if mark:
        ended = b.Where(b.Equal(places, counts), np.array(_END, STRING), tokens)
        tokens, most = b.Concat(b.StringConcat(blank, np.array(_START, STRING)), ended, axis=1), most + 2 * b.Sign(most)
    width = b.Unsqueeze(most, [0])
    return b.Reshape(b.Slice(tokens, [0], width, [1]), b.Concat(b.Shape(x), width, axis=0), allowzero=1)


register(
    "Tokenizer",
    Schema(
        "Cuts each string into tokens along a new last axis, which `pad_value` fills. They are the longest matches of "
        "`tokenexp`, or what lies between the matches of each of `separators` in turn; both are in RE2's syntax. With "
        'a `tokenexp` of "." or one empty separator they are the characters. Tokens of fewer than `mincharnum` '
        "characters are dropped, and `mark` puts U+0002 before each string's tokens and U+0003 after them.",
        inputs=(Parameter("X", tensors("string")),),
        outputs=(Parameter("Y"),),
        attributes={
            "mark": Attribute("int", required=True),
            "mincharnum": Attribute("int", required=True),
            "pad_value": Attribute("string", required=True),
            "separators": Attribute("strings"),
            "tokenexp": Attribute("string"),
        },
    ),
    domain="com.microsoft",
    infer=_infer,
    prepare=_prepare,
    export=_export,
    gradient=NoGradient("it works on strings", zero=True),
)
