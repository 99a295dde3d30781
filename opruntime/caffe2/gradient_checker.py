"""Checking an operator's gradient against finite differences, as `caffe2.python.gradient_checker` does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.caffe2._backward import backward_pass
from opruntime.caffe2._errors import as_runtime_errors
from opruntime.caffe2._running import Blobs, Runner
from opruntime.errors import Error
from opruntime.formats.caffe2.messages import NetDef

__all__ = ["GradientChecker"]


class GradientChecker:
    """`threshold` is both the absolute and the relative tolerance. No workspace is touched."""

    def __init__(self, stepsize: float, threshold: float, device_option: Any = None, workspace_name: str = "") -> None:
        self._stepsize, self._threshold = stepsize, threshold

    @as_runtime_errors()
    def CheckSimple(
        self, op: Any, inputs: Sequence[Any], input_to_check: int, outputs_with_grads: Sequence[int]
    ) -> tuple[bool, np.ndarray, np.ndarray]:
        """Whether the gradient of ½·Σy² in one input agrees with central differences, that gradient, and those."""
        if len(inputs) != len(op.input):
            raise Error(f"the operator has {len(op.input)} inputs, but {len(inputs)} arrays are given")
        checked, outputs = op.input[input_to_check], [op.output[index] for index in outputs_with_grads]
        backward, gradients = backward_pass([op], {y: f"{y}_grad" for y in outputs})
        if checked not in gradients:
            raise Error(f"{op.type} has no gradient for its input {checked!r}")
        blobs, forward = Blobs(), Runner(NetDef(op=[op]), runs_once=True)

        def loss(x: np.ndarray) -> float:
            for blob, data in {**dict(zip(op.input, inputs)), checked: x}.items():
                blobs.feed(blob, data)
            forward.run(blobs)
            return sum(np.square(blobs.fetch(y), dtype=np.float64).sum() for y in outputs) / 2

        x = np.array(inputs[input_to_check])
        loss(x)
        for y in outputs:
            blobs.feed(f"{y}_grad", blobs.fetch(y))
        Runner(NetDef(op=backward), runs_once=True).run(blobs)
        gradient = blobs.fetch(gradients[checked]).copy()

        estimate = np.zeros_like(x)
        for index in np.ndindex(x.shape):
            above, below = x.copy(), x.copy()
            above[index] += self._stepsize
            below[index] -= self._stepsize
            estimate[index] = (loss(above) - loss(below)) / (2 * self._stepsize)
        return bool(np.allclose(gradient, estimate, self._threshold, self._threshold)), gradient, estimate
