"""Fit an ONNX model's weights to measurements with `scipy.optimize.least_squares`, using the model's exact Jacobian."""

import numpy as np
import onnx.parser
import scipy.optimize

import opruntime

# A damped oscillation. Any model would do: `opruntime.load` takes a path too.
MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
ringing (double[n] time) => (double[n] signal)
<double amplitude = {1.0}, double decay = {-0.1}, double frequency = {2.8}, double phase = {0.0}> {
    exponent = Mul(decay, time)
    envelope = Exp(exponent)
    turned = Mul(frequency, time)
    angle = Add(turned, phase)
    wave = Sin(angle)
    damped = Mul(envelope, wave)
    signal = Mul(amplitude, damped)
}
"""
TRUTH = {"amplitude": 2.0, "decay": -0.4, "frequency": 3.0, "phase": 0.5}


def fit(graph: opruntime.Graph, feeds: dict[str, np.ndarray], measured: np.ndarray) -> dict[str, np.ndarray]:
    """The weights with which the graph's output is nearest to `measured`."""
    output, weights = graph.outputs[0].name, graph.weights
    session = opruntime.Session(opruntime.jacobian(graph, of=output, wrt=list(weights)))
    ends = np.cumsum([array.size for array in weights.values()])

    def unpacked(vector: np.ndarray) -> dict[str, np.ndarray]:
        parts = zip(weights.items(), np.split(vector, ends[:-1]))
        return {name: part.reshape(array.shape).astype(array.dtype) for (name, array), part in parts}

    def residuals(vector: np.ndarray) -> np.ndarray:
        (predicted,) = session.run([output], feeds | unpacked(vector))  # which computes no derivative
        return (predicted - measured).ravel()

    def jacobian(vector: np.ndarray) -> np.ndarray:
        _, *blocks = session.run(None, feeds | unpacked(vector))
        return np.hstack([block.reshape(measured.size, -1) for block in blocks])

    start = np.concatenate([array.ravel() for array in weights.values()])
    return unpacked(scipy.optimize.least_squares(residuals, start, jacobian).x)


if __name__ == "__main__":
    time = np.linspace(0, 6, 200)
    clean = TRUTH["amplitude"] * np.exp(TRUTH["decay"] * time) * np.sin(TRUTH["frequency"] * time + TRUTH["phase"])
    measured = clean + np.random.default_rng(0).normal(0, 0.01, time.shape)
    found = fit(opruntime.load(onnx.parser.parse_model(MODEL)), {"time": time}, measured)
    for name, true in TRUTH.items():
        print(f"{name:9} {found[name]:7.3f}, truly {true:4.1f}")
    if not all(abs(found[name] - true) < 0.02 for name, true in TRUTH.items()):
        raise SystemExit("The fit missed the true weights")
