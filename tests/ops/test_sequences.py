import numpy as np
import pytest

import opruntime
from opruntime.ir import OptionalType, TensorType
from tests.support import assert_close, assert_differentiates, assert_matches_onnxruntime, normal, run


def split_and_read(b, x):
    parts = b.SplitToSequence(x, np.array(2), axis=-1)
    return b.SequenceAt(parts, 0) * b.SequenceAt(parts, 1), b.Sin(b.SequenceAt(parts, -1))


def unbind_and_stack(b, x):
    return b.Sin(b.ConcatFromSequence(b.SplitToSequence(x, axis=1, keepdims=0), axis=-1, new_axis=1))


def unbind_as_torch_does(b, x):
    return b.Sin(b.SequenceAt(b.SplitToSequence(x, 1, keepdims=0), 1))


def edit(b, x, y, position):
    items = b.SequenceInsert(b.SequenceConstruct(x, b.Sin(y), x * x), b.Cos(x), position)
    items = b.SequenceInsert(b.SequenceErase(b.SequenceErase(items), position), y)
    return b.Sin(b.ConcatFromSequence(items, axis=0)), b.SequenceAt(items, position)


def map_items(b, x, scale, shift):
    items = b.SplitToSequence(x, [1, 3, 1])
    body = b.subgraph()
    item, other, whole = (body.input(name, x.dtype) for name in ("item", "other", "whole"))
    mapped = b.SequenceMap(items, items, scale, body=body.build(body.Sin(item * whole + shift) * other, item + 1))
    return b.ConcatFromSequence(mapped[0], axis=0)


def optional(b, x, present):
    full, empty = b.subgraph(), b.subgraph()
    maybe = b.If(
        present,
        then_branch=full.build(full.Optional(full.Sin(x))),
        else_branch=empty.build(empty.Optional(type=TensorType(x.dtype, [None]))),
    )
    some, none = b.subgraph(), b.subgraph()
    product = some.OptionalGetElement(maybe) * some.OptionalGetElement(maybe)
    return b.If(b.OptionalHasElement(maybe), then_branch=some.build(product), else_branch=none.build(none.Cos(x)))


def optional_read_twice(b, x):
    wrapped = b.Optional(x)
    return b.OptionalGetElement(wrapped) * b.Sin(b.OptionalGetElement(wrapped))


GRADIENT_CASES = {
    "split and read": (split_and_read, normal(3, 5)),
    "unbind and stack": (unbind_and_stack, normal(2, 3, 4)),
    "unbind as torch does": (unbind_as_torch_does, normal(3, 2)),
    "edit from the front": (edit, normal(2, 3), normal(4, 3), np.array(1)),
    "edit from the back": (edit, normal(2, 3), normal(4, 3), np.array(-2, np.int32)),
    "map": (map_items, normal(5, 2), normal(2), normal()),
    "full optional": (optional, normal(3), np.array(True)),
    "empty optional": (optional, normal(3), np.array(False)),
    "optional read twice": (optional_read_twice, normal(3)),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_forward(case):
    function, *arrays = GRADIENT_CASES[case]
    assert_matches_onnxruntime(function, *(x.astype(np.float32) if x.dtype.kind == "f" else x for x in arrays))


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    assert_differentiates(*GRADIENT_CASES[case])


def test_items_share_only_the_sizes_that_they_must():
    b = opruntime.Builder()
    items = b.SequenceConstruct(b.input("x", np.float32, ["n", 2]), b.input("y", np.float32, ["n", 3]))
    first, second = b.SequenceAt(items, 0), b.SequenceAt(items, 1)
    assert first.shape == second.shape == ("n", None)
    assert first.dims[1] != second.dims[1]


def test_an_empty_sequence_takes_the_type_of_its_first_item():
    b = opruntime.Builder()
    items = b.SequenceInsert(b.SequenceEmpty(), b.input("x", np.float32, ["n", 2]))
    assert b.ConcatFromSequence(items, axis=1, new_axis=1).shape == ("n", None, 2)


@pytest.mark.parametrize(("split", "expected"), [(None, [0, 1, 2]), (1, [0, 1, 2]), (2, [[0, 1], [2]])])
def test_only_parts_of_one_lose_their_axis(split, expected):
    assert_close(run(lambda b, x: b.SplitToSequence(x, split, keepdims=0), np.arange(3)), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, x: b.SequenceAt(b.SequenceConstruct(x), 1), "position 1 is out of range"),
        (lambda b, x: b.SequenceInsert(b.SequenceConstruct(x), x, -2), "position -2 is out of range"),
        (lambda b, x: b.SequenceErase(b.SequenceEmpty()), "out of range for a sequence of 0"),
        (lambda b, x: b.SequenceInsert(b.SequenceEmpty(), x), "dtype of the others"),
        (lambda b, x: b.ConcatFromSequence(b.SequenceEmpty(), axis=0), "is empty"),
        (lambda b, x: b.SplitToSequence(x, [1, 1]), "add up to 3"),
        (lambda b, x: b.SplitToSequence(x, 0), "must be positive"),
        (lambda b, x: b.OptionalGetElement(b.Optional(type=x.type)), "is empty"),
        (lambda b, x: b.Optional(), "needs an input"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(opruntime.Error, match=message):
        run(function, normal(3))


@pytest.mark.parametrize("content", [None, np.ones(2, np.float32)])
def test_an_optional_input(content):
    b = opruntime.Builder()
    graph = b.build(y=b.OptionalHasElement(b.input("x", OptionalType(TensorType(np.float32, [2])))))
    assert opruntime.Session(graph).run(None, {"x": content})[0] == (content is not None)
