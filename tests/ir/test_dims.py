import operator
import random

import pytest

from opruntime.ir import dims

N, M = dims.named("n"), dims.named("m")
OPERATIONS = [
    *(
        (operation, operation)
        for operation in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
    ),
    (dims.minimum, min),
    (dims.maximum, max),
]


def random_expression(source, depth, n, m):
    """A size, and its value worked out on ints alone."""
    if depth == 0:
        number = source.randint(-6, 6)
        return source.choice([(N, n), (M, m), (number, number), (number, number)])
    (a, a_value), (b, b_value) = (random_expression(source, source.randrange(depth), n, m) for _ in range(2))
    symbolic, plain = source.choice(OPERATIONS)
    if b_value == 0 and plain in (operator.floordiv, operator.mod):
        return a, a_value
    return symbolic(a, b), plain(a_value, b_value)


def test_formulas_and_bounds_agree_with_ints():
    source = random.Random(0)
    for _ in range(5000):
        n, m = source.randrange(9), source.randrange(9)
        values = {dims.as_symbol(N): n, dims.as_symbol(M): m}
        (a, a_value), (b, b_value) = (random_expression(source, 5, n, m) for _ in range(2))
        low, high = dims.bounds(a)
        assert low <= dims.evaluate(a, values) == a_value <= high, a
        assert a_value < b_value or not dims.below(a, b)
        assert a_value >= b_value or not dims.at_least(a, b)
        assert a_value != b_value or not dims.differ(a, b)
        if (quotient := dims.exact_quotient(a, b)) is not None:
            assert dims.evaluate(quotient, values) * b_value == a_value


@pytest.mark.parametrize(
    ("size", "normal_form"),
    [
        ((N + M) * (N - M), N * N - M * M),
        (N + 3 - N, 3),
        ((6 * N * M + 3 * N) // (3 * N), 2 * M + 1),
        ((N // 2 + 1) // 2, (N + 2) // 4),
        (dims.minimum(N, 2**63 - 1), N),
        (dims.maximum(N, -1), N),
        (dims.either_unless_one(N, M), dims.either_unless_one(M, dims.either_unless_one(M, N))),
    ],
)
def test_equal_sizes_have_one_form(size, normal_form):
    assert size == normal_form
    assert hash(size) == hash(normal_form)


def test_users_see_numbers_names_and_formulas():
    assert [dims.public(size) for size in (3, N, 2 * N - 1, N + dims.unknown())] == [3, "n", "2*n - 1", None]
    assert dims.unknown() != dims.unknown()


def test_compiled_sizes_equal_evaluated_ones_whatever_their_names():
    a, b = dims.named("a); raise SystemExit #"), dims.unknown()
    sizes = [
        7,
        -a,
        a * a * b - 3,
        (a + 1) // b,
        dims.minimum(a - b, 2) * dims.maximum(a, b),
        dims.either_unless_one(a, b),
    ]
    for pair in ((5, 3), (1, 8)):
        values = dict(zip((dims.as_symbol(a), dims.as_symbol(b)), pair))
        assert dims.evaluator(sizes)(values) == dims.evaluate_all(sizes, values)
