"""Random numbers that follow from an input, so that a training run can be repeated and resumed."""

import numpy as np

from opruntime.ir import Attribute, NoGradient, Parameter, Schema, TensorType, register
from opruntime.ir.schema import INDICES
from opruntime.ir.types import FLOAT32
from opruntime.kernels import memory
from opruntime.ops.batching import leading


def _keyed_uniform(x: np.ndarray, key: np.ndarray, *, stream: int) -> np.ndarray:
    generator = np.random.default_rng([stream, *key.ravel().tolist()])
    return generator.random(dtype=FLOAT32, out=memory.empty(x.shape, FLOAT32))


register(
    "KeyedUniformLike",
    Schema(
        "Uniform float32 numbers in [0, 1), in X's shape. The same key and stream give the same numbers.",
        inputs=(Parameter("X"), Parameter("key", INDICES)),
        outputs=(Parameter("Y"),),
        attributes={"stream": Attribute("int", 0)},
    ),
    infer=lambda x, key, **_: TensorType(FLOAT32, x.tensor_type.dims),
    kernel=_keyed_uniform,
    gradient=NoGradient("its draws do not change smoothly with any input", zero=True),
    batch=leading(),
)
