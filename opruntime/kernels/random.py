"""The source of every random operator's numbers."""

import numpy as np


def generator(seed: float | None) -> "np.random.Generator":
    """A generator that repeats its draws for a seed, and is fresh without one. ONNX's seeds may be fractions."""
    return np.random.default_rng(None if seed is None else int(np.float64(seed).view(np.uint64)))
