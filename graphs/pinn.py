"""Solve a Poisson problem with a physics-informed network, whose loss holds the network's own second derivatives.

On the unit square, -Δu = 2π² sin(πx) sin(πy) with u = 0 on the border. The solution is sin(πx) sin(πy).
"""

import itertools

import numpy as np

import opruntime

STEPS, POINTS, WIDTH = 400, 128, 24
TOLERANCE = 0.01


def problem() -> opruntime.Graph:
    b, rng = opruntime.Builder("poisson"), np.random.default_rng(0)
    points = b.input("points", np.float32, ["n", 2])
    x, y = points[:, 0], points[:, 1]

    hidden = 2 * points - 1
    for layer, (inputs, outputs) in enumerate(itertools.pairwise([2, WIDTH, WIDTH, 1])):
        weight = b.constant(rng.normal(0, inputs**-0.5, (inputs, outputs)), f"weight{layer}", np.float32)
        bias = b.constant(rng.normal(0, 0.3, outputs), f"bias{layer}", np.float32)
        hidden = (b.Tanh(hidden) if layer else hidden) @ weight + bias
    u = 16 * x * (1 - x) * y * (1 - y) * hidden[:, 0]  # zero on the border, whatever the weights

    # Each u depends on its own point alone, so the gradient of their sum holds every point's derivatives.
    slope = b.grad(u, points)
    laplacian = sum(b.grad(slope[:, axis], points)[:, axis] for axis in range(2))
    residual = laplacian + 2 * np.pi**2 * b.Sin(np.pi * x) * b.Sin(np.pi * y)
    return b.build(u=u, loss=b.ReduceMean(residual * residual, keepdims=0))


def solve() -> float:
    """The largest error on a grid, which training never sees."""
    rng = np.random.default_rng(1)
    optimizer = opruntime.AdamW(lambda step: 0.02 * (1 - step / STEPS), weight_decay=0)
    trainer = opruntime.Trainer(problem(), "loss", optimizer=optimizer)
    for _ in range(STEPS):
        trainer.step({"points": rng.random((POINTS, 2), np.float32)})

    grid = np.float32(list(itertools.product(np.linspace(0, 1, 11), repeat=2)))
    (u,) = opruntime.Session(trainer.graph).run(["u"], {"points": grid})
    return float(np.abs(u - np.sin(np.pi * grid).prod(axis=1)).max())


if __name__ == "__main__":
    error = solve()
    print(f"The largest error against the exact solution is {error:.4f}")
    if not error < TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE}")
