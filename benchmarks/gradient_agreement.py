"""Check gradients taken from the ONNX file alone against PyTorch autograd, for float inputs and every weight."""

import numpy as np

from benchmarks import checks
from benchmarks.gradients import OUTPUT_NAMES, OurStep, TorchStep, as_parameter_gradients, float_inputs
from benchmarks.models import MODELS

TOLERANCE = 1e-3
# Some gradients are zero but for rounding, such as that of attention's key bias, which Softmax cancels. So a gradient's
# own largest entry counts as no less than this share of the largest entry of any weight's gradient.
SMALLEST_SCALE = 1e-3


def check(name: str) -> tuple[bool, str]:
    feeds = MODELS[name].feeds()
    inputs = float_inputs(feeds)
    theirs = TorchStep(name, feeds, inputs)
    ours = OurStep(name, feeds, theirs.output_shape, inputs)
    labels = ["output", *inputs, *theirs.parameters]
    actual = dict(zip(labels, as_parameter_gradients(ours.call(), ours.weights, theirs.parameters), strict=True))
    expected = dict(zip(labels, theirs.call(), strict=True))

    floor = SMALLEST_SCALE * max(np.abs(expected[label]).max() for label in theirs.parameters)
    errors = {}
    for label, want in expected.items():
        if actual[label].shape != want.shape:
            return False, f"{label} has shape {actual[label].shape}, not {want.shape}"
        scale = max(np.abs(want).max(), floor if label in theirs.parameters else 0)
        errors[label] = np.nan_to_num(np.abs(actual[label] - want).max() / scale, nan=np.inf)

    worst = max(theirs.parameters, key=errors.__getitem__)
    details = [f"{label} {errors[label]:.1e}" for label in ("output", *inputs)]
    details.append(f"worst of {len(theirs.parameters)} weights {errors[worst]:.1e} ({worst})")
    return max(errors.values()) <= TOLERANCE, ", ".join(details)


if __name__ == "__main__":
    checks.main(__doc__, OUTPUT_NAMES, check)
