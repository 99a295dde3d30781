import numpy as np
import pytest

import opruntime
from opruntime.ir.rewriting import expand_node, rewrite
from tests.ops.shorthand import call
from tests.support import assert_close, assert_differentiates, make_graph, normal, run, run_graph


def operands(*shapes):
    return [normal(*shape, seed=i) for i, shape in enumerate(shapes)]


MATMUL_SHAPES = [
    [(4,), (4,)],
    [(4,), (4, 3)],
    [(4,), (2, 4, 3)],
    [(2, 3, 4), (4,)],
    [(2, 3, 4), (4, 5)],
    [(3, 4), (2, 4, 5)],
    [(2, 1, 3, 4), (5, 4, 2)],
]
EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 2, 5)],
    "abc,cbd": [(2, 3, 4), (4, 3, 5)],
    "...ij, ...jA": [(2, 1, 3, 4), (5, 4, 2)],
    "ii": [(3, 3)],
    "ijii,jk->ki": [(3, 2, 3, 3), (2, 4)],
    "i,j->ji": [(3,), (4,)],
    "ij,jk->ik": [(3, 1), (4, 2)],
    "ij,kl,jk->li": [(2, 3), (4, 1), (3, 4)],
    "i,i,->": [(3,), (3,), ()],
}
GROUPS = np.array([[2, 0], [2, 2], [0, 3]])
SINGULAR = np.array([[[1.0, 2, 3], [2, 4, 6], [1, 0, 1]], np.ones((3, 3))])

GRADIENT_CASES = {
    **{f"MatMul {shapes}": (call("MatMul"), *operands(*shapes)) for shapes in MATMUL_SHAPES},
    **{f"Einsum {text}": (call("Einsum", equation=text), *operands(*shapes)) for text, shapes in EQUATIONS.items()},
    "Gemm": (call("Gemm"), *operands((2, 3), (3, 4))),
    "Gemm transA": (call("Gemm", transA=1, alpha=0.5, beta=2), *operands((3, 2), (3, 4), (2, 1))),
    "Gemm transB": (call("Gemm", transB=1), *operands((2, 3), (4, 3), (4,))),
    "Gemm both": (call("Gemm", transA=1, transB=1, beta=0), *operands((3, 2), (4, 3), ())),
    "Gemm vector": (call("Gemm", transA=1), *operands((3,), (3, 4), (4,))),
    "Gemm batched": (call("Gemm", transA=1, transB=1), *operands((2, 3, 5), (4, 3), (2, 1, 4))),
    "GroupedMatMul": (call("GroupedMatMul"), *operands((3, 5), (4, 5, 2)), GROUPS, normal(4, 2)),
    "GroupedMatMul transB": (call("GroupedMatMul", transB=1), *operands((3, 5), (4, 2, 5)), GROUPS),
    "Det": (call("Det"), normal(2, 3, 3)),
    "Det singular": (call("Det"), SINGULAR),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    assert_differentiates(*GRADIENT_CASES[case])


def expanded(graph):
    return rewrite(graph, lambda b, node, inputs: expand_node(b, node, inputs))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum_and_its_expansion_agree_with_numpy(equation, dynamic):
    for dtype in (np.float32, np.int8):
        arrays = [(3 * x).astype(dtype) for x in operands(*EQUATIONS[equation])]
        graph, feeds = make_graph(call("Einsum", equation=equation), *arrays, dynamic=dynamic)
        for version in (graph, expanded(graph)):
            assert_close(run_graph(version, feeds), [np.einsum(equation, *arrays)])


def test_a_symbolic_einsum_size_may_turn_out_to_be_one():
    b = opruntime.Builder()
    y = b.Einsum(b.input("p", np.float64, ["b", "n"]), b.input("q", np.float64, ["c", "m"]), equation="bi,bi->b")
    p, q = operands((1, 3), (2, 1))
    assert_close(run_graph(expanded(b.build(y=y)), {"p": p, "q": q}), [(p * q).sum(1)])


def test_a_weights_gradient_is_one_product_of_matrices():
    graph, _ = make_graph(call("MatMul"), *operands((2, 3, 4), (4, 5)), dynamic=True)
    product = opruntime.grad(graph, of={"y0": "dy"}, wrt=["x1"]).nodes
    assert [node.output.rank for node in product if node.op.name == "MatMul"] == [3, 2]


@pytest.mark.parametrize(("alpha", "beta", "expected"), [(2, -1, 2**61 - 1), (2.0**-60, 0.5, 2)])
def test_integer_gemm(alpha, beta, expected):
    graph, feeds = make_graph(call("Gemm", alpha=alpha, beta=beta), *np.array([2**60 + 1, 1, 3]).reshape(3, 1, 1))
    assert run_graph(graph, feeds)[0].item() == run_graph(expanded(graph), feeds)[0].item() == expected


@pytest.mark.parametrize("largest", [1000, 2**30])
def test_integer_products_are_exact(largest):
    a, b = np.random.default_rng(0).integers(-largest, largest, (2, 4, 4))
    assert run(call("MatMul"), a, b).tolist() == (a.astype(object) @ b.astype(object)).tolist()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "arrays", "message"),
    [
        (call("MatMul"), operands((2, 3), (4, 2)), "inner sizes"),
        (call("MatMul"), operands((), (4, 2)), "no scalars"),
        (call("Gemm"), operands((2, 3), (2, 3, 2)), "must be a matrix"),
        (call("Gemm"), operands((1, 3), (3, 2), (4, 2)), "C of .* does not broadcast"),
        (call("Det"), operands((2, 3)), "last two sizes"),
        (call("Einsum", equation="ij,jk"), operands((2, 3)), "2 terms for 1 inputs"),
        (call("Einsum", equation="ijk"), operands((2, 3)), "does not fit"),
        (call("Einsum", equation="ij->k"), operands((2, 3)), "letters of the inputs"),
        (call("Einsum", equation="i..j"), operands((2, 3)), "at most one ellipsis"),
        (call("Einsum", equation="ii"), operands((2, 3)), "diagonal"),
        (call("GroupedMatMul"), [*operands((3, 5), (4, 5, 2)), -GROUPS], "must lie in"),
    ],
)
def test_mistakes_are_reported(function, arrays, message, dynamic):
    with pytest.raises(opruntime.Error, match=message):
        run(function, *arrays, dynamic=dynamic)
