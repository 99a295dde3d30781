"""New buffers: working memory, constants, and tables that depend on a run's sizes."""

from collections.abc import Sequence

import numpy as np

from opruntime.codegen.machine import CACHE_LINE
from opruntime.codegen.schedules import Recipe, parts_of
from opruntime.ir import dims
from opruntime.ir.dims import Dim, Size
from opruntime.lowering.views import Buffer, View

_LARGEST_COPIED = 256 * CACHE_LINE  # bytes in a constant


def allocate(dtype: np.dtype, sizes: Sequence[Dim], order: Sequence[int] | None = None) -> View:
    return View.dense(Buffer(dtype, dims.product(sizes)), sizes, order)


class Constants:
    def __init__(self) -> None:
        self._numbers: dict[tuple[np.dtype, int, bytes], View] = {}
        """Equal numbers share a view, and so one operand of a fusion."""

    def constant(self, array: np.ndarray) -> View:
        """A view of the array's own memory; only a small one that is not row-major is copied."""
        if array.size == 1:
            key = array.dtype, array.ndim, array.tobytes()
            if key not in self._numbers:
                buffer, shape = Buffer(array.dtype, 1, array.copy(), is_constant=True), array.shape
                self._numbers[key] = View(buffer, 0, shape, (0,) * len(shape))
            return self._numbers[key]
        is_ragged = any(stride % array.itemsize for stride in array.strides)
        if is_ragged or (array.nbytes <= _LARGEST_COPIED and not array.flags.c_contiguous):
            array = np.array(array, order="C")
        buffer = Buffer(array.dtype, array.size, array, is_constant=True)
        return View(buffer, 0, (), ()).restride(array.shape, [stride // array.itemsize for stride in array.strides])

    def table(self, dtype: np.dtype, sizes: Sequence[Dim], recipe: Recipe) -> View:
        """The recipe's array, made once for each set of sizes."""
        if not any(parts_of((sizes, recipe), Size)):
            return self.constant(np.ascontiguousarray(recipe.make(), dtype).reshape(dims.evaluate_all(sizes, {})))
        return View.dense(Buffer(dtype, dims.product(sizes), recipe=recipe), sizes)
