"""Every operator has a gradient that some test checks, or says why it has none. Its facts are on its record."""

import ast
import importlib
import re
from pathlib import Path

import opruntime
from opruntime.autodiff import sweep
from opruntime.formats.onnx import opsets
from opruntime.ir import NoGradient, registry
from tests.support import make_graph

CHECKED_ELSEWHERE = {
    "Allreduce": ("tests.training.test_distributed", "test_two_ranks_reach_the_weights_of_one_process"),
}
"""Operators that no table of cases can hold, with the test that checks each one's gradient."""


def built_in_operators():
    return [op for op in registry.operators() if op.domain in (registry.OWN_DOMAIN, *opsets.NEWEST)]


def gradient_cases():
    tests = Path(__file__).parent
    for path in sorted([*tests.glob("ops/test_*.py"), *tests.glob("autodiff/test_*.py")]):
        module = importlib.import_module(f"tests.{path.parent.name}.{path.stem}")
        for function, *rest in getattr(module, "GRADIENT_CASES", {}).values():
            options = rest.pop() if isinstance(rest[-1], dict) else {}
            yield function, rest, options.get("order", 2)


def differentiated_operators(monkeypatch):
    """The operators that the sweep passes through when each case is differentiated as often as its test does."""
    met, input_gradients = set(), sweep._input_gradients

    def record(b, node, *rest):
        met.add(node.op)
        return input_gradients(b, node, *rest)

    monkeypatch.setattr(sweep, "_input_gradients", record)
    for function, arrays, order in gradient_cases():
        graph, _ = make_graph(function, *arrays, dynamic=True)
        for level in range(order):
            of, wrt = ([v.name for v in values if v.dtype.kind == "f"] for values in (graph.outputs, graph.inputs))
            graph = opruntime.grad(graph, {name: f"seed{level}_{i}" for i, name in enumerate(of)}, wrt)
    return met


def test_every_operator_has_a_checked_gradient_or_a_reason(monkeypatch):
    checked = differentiated_operators(monkeypatch)
    unchecked = [
        op.name
        for op in built_in_operators()
        if not (isinstance(op.gradient, NoGradient) and op.gradient.reason)
        and op not in checked
        and op.name not in CHECKED_ELSEWHERE
    ]
    assert not unchecked, f"add to a GRADIENT_CASES table, or give a NoGradient: {unchecked}"


def test_the_named_tests_exist():
    for name, (module, test) in CHECKED_ELSEWHERE.items():
        assert registry.find(name) is not None
        assert callable(getattr(importlib.import_module(module), test))


KNOW_OPERATORS = ("ops/", "lowering/rules/", "formats/")
MATCH_PATTERNS = {
    "autodiff/basis.py": "the product of unit vectors with a matrix is that matrix",
    "autodiff/dummies.py": "nodes that read a transposition's dummy only for its shape",
    "autodiff/stable_forms.py": "chains such as Log of Sigmoid",
    "passes/attention.py": "attention as exporters write it",
    "passes/block_weights.py": "a dequantised constant on its way to a product or a Gather",
    "passes/picked_rows.py": "a few rows picked from a product",
    "passes/pooled_products.py": "an average pool next to a 1 x 1 convolution",
    "passes/lora/adapting.py": "the products and gathers that read a weight",
    "passes/lora/merging.py": "an adapter's scale, and the sum that its branch ends in",
    "passes/lora/readers.py": "a weight on its way to a product",
    "passes/narrow_types.py": "products between dequantisations",
    "passes/order/conversion.py": "Transposes and Reshapes, which are what it moves and removes",
    "passes/order/images.py": "Transposes, and the check of a gradient's seed",
    "passes/weights.py": "a bias added to a layer",
    "tools/example_inputs.py": "indices that reach a Gather",
    "training/caches.py": "a decoder's past, joined to its new rows",
    "training/losses.py": "a classifier that ends in Softmax or Sigmoid",
    "training/modes.py": "the layers that differ in training, and the loops around them",
}
"""Modules that look for a pattern of particular operators, and so have to name them."""


def test_only_patterns_name_operators():
    names, package = {op.name for op in registry.built_ins()}, Path(opruntime.__file__).parent
    naming = set()
    for path in package.rglob("*.py"):
        module, text = path.relative_to(package).as_posix(), path.read_text("utf-8")
        if ".op.name" in text and not module.startswith(KNOW_OPERATORS):
            text = re.sub(r'own_operator\((\w+), "\w+"\)', r"\1", text)  # which builds a node, and tests none
            constants = (node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant))
            if not names.isdisjoint(constants):
                naming.add(module)
    assert naming <= MATCH_PATTERNS.keys(), "put the fact on the operators' records; see docs/adding-an-operator.md"
