"""One-node models of ONNX Runtime's operators, and that runtime as their oracle."""

import numpy as np
import onnx

import opruntime
from tests.formats.models import one_node
from tests.support import assert_close, run_graph, run_onnxruntime


def vendor_node(operator, inputs, attributes=None, outputs=1, fed=1, dynamic=False):
    """A model and its feeds. Inputs after the first `fed` are initializers."""
    domain = "" if operator == "SimplifiedLayerNormalization" else "com.microsoft"
    attributes = {name: value for name, value in (attributes or {}).items() if value is not None}
    fixed = range(fed, len(inputs))
    model, feeds = one_node(f"{domain}.{operator}", 1 if domain else 17, inputs, attributes, outputs, fixed, dynamic)
    if domain:
        model.opset_import.append(onnx.helper.make_opsetid("", 17))
    return model, feeds


def assert_near(actual, expected, tolerance):
    """A quantised value may be one level off, where the real one lies on a boundary."""
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        if got.dtype.kind in "iu" and got.itemsize == 1:
            np.testing.assert_allclose(got.astype(int), wanted.astype(int), rtol=0, atol=1, strict=True)
            assert np.count_nonzero(got != wanted) <= 1 + got.size // 20
        else:
            assert_close(got, wanted, tolerance)


def assert_as_onnxruntime(model, feeds, tolerance=1e-5):
    """We compute what ONNX Runtime does, and so does it from our export, which is standard."""
    graph, expected = opruntime.load(model), run_onnxruntime(model, feeds)
    assert_near(run_graph(graph, feeds), expected, tolerance)
    exported = opruntime.to_onnx(graph)
    onnx.checker.check_model(exported, full_check=True)
    assert [entry.domain for entry in exported.opset_import] == [""]
    assert_near(run_onnxruntime(exported, feeds), expected, tolerance)


class Draws:
    """Seeded random inputs and attributes."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def maybe(self, value):
        return self.pick(value, None)

    def sizes(self, count, low=1, high=6):
        return self.rng.integers(low, high + 1, count).tolist()

    def floats(self, *shape, dtype=np.float32):
        return self.rng.standard_normal(shape).astype(dtype)

    def integers(self, dtype, *shape, limit=None):
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if limit is None else (0, limit)
        return self.rng.integers(low, high, shape, dtype)

    def scale(self, *shape, about=0.02):
        return np.asarray(self.rng.uniform(about / 2, about * 2, shape), np.float32)

    def quantised(self, dtype, *shape, needs_zero=True):
        """A tensor, its scale and its zero point."""
        zero = self.integers(dtype)
        return [self.integers(dtype, *shape), self.scale(), zero if needs_zero else self.maybe(zero)]
