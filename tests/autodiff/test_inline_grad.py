"""`b.grad` on Values."""

import numpy as np
import pytest

import opruntime
from tests.support import assert_close, assert_exports, make_graph, normal, run

X, Y = normal(2, 3), normal(2, 3, seed=1)


def test_any_order():
    def derivatives(b, x):
        found = [b.Sin(2 * x)]
        for _ in range(3):
            found.append(b.grad(found[-1], x))
        return found[1:]

    assert_close(run(derivatives, X, dynamic=True), [2 * np.cos(2 * X), -4 * np.sin(2 * X), -8 * np.cos(2 * X)])
    assert_exports(*make_graph(derivatives, X.astype(np.float32), dynamic=True))


def test_lists_and_seeds():
    def derivatives(b, x, y):
        product = x * y
        both = b.grad([product, product * x], [x, product], seed=[y, 2])
        return [*both, b.grad(product, y, seed=Y), *b.grad(x + 1, [y])]

    assert_close(run(derivatives, X, Y, dynamic=True), [Y * Y + 4 * X * Y, Y + 2 * X, X * Y, 0 * Y])


def test_a_body_differentiates_through_what_it_reads_from_outside():
    def descend(b, x):
        scale = x * x
        body = b.subgraph()
        body.input("turn", np.int64, [])
        condition, point = body.input("condition", np.bool_, []), body.input("point", np.float64, [2, 3])
        d_point, d_x = body.grad(scale * point * point + x, [point, x])
        return b.Loop(2, True, Y, body=body.build(condition, point - d_point, d_x))

    second = Y - 2 * X * X * Y
    assert_close(run(descend, X), [second - 2 * X * X * second, 2 * X * np.stack([Y, second]) ** 2 + 1])
    opruntime.check_gradients(*make_graph(descend, X))


def test_a_trainer_fits_a_slope():
    b = opruntime.Builder()
    graph = b.build(y=b.input("x", np.float32, ["n", 1]) ** 2 @ b.constant([[0.0]], "w"))

    def loss(b, y):
        x = b.value("x")
        return b.ReduceMean((b.grad(y, x) - 6 * x) ** 2, keepdims=0)

    trainer = opruntime.Trainer(graph, loss, optimizer=opruntime.SGD(0.125))
    assert [trainer.step({"x": np.float32([[1], [-1]])}) for _ in range(2)] == [36, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.grad("x", x), "is a Value or a list"),
        (lambda b, x: b.grad(x, []), "is a Value or a list"),
        (lambda b, x: b.grad(b.Shape(x), x), "only float tensors"),
        (lambda b, x: b.grad([x, x], x, seed=x), "a list of 2"),
        (lambda b, x: b.grad(x, x, seed=np.ones(3)), "shape"),
        (lambda b, x: b.grad(x, x, seed=b.Cast(x, to=np.float32)), "must be float64"),
        (lambda b, x: b.grad(x, opruntime.Builder().constant(1.0)), "another Builder"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(opruntime.Error, match=message):
        make_graph(call, X)
