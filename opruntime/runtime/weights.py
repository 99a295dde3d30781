"""Preparing a region's weights, without ever holding two copies of the model.

Packing only permutes a weight, so once it is packed the graph gives up its own copy and keeps the way back instead.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opruntime.codegen.machine import CACHE_LINE
from opruntime.ir import Value
from opruntime.kernels import memory
from opruntime.lowering.launch import Launch
from opruntime.lowering.region import Region
from opruntime.lowering.views import View

_SMALLEST_RELEASED = 1 << 16

Span = tuple[int, int]


def _span(array: np.ndarray) -> Span | None:
    """The address and size of a large array that fills its memory, in any order of axes."""
    if array.nbytes < _SMALLEST_RELEASED or not array.transpose(np.argsort(array.strides)[::-1]).flags.c_contiguous:
        return None
    return array.ctypes.data, array.nbytes


class Holders:
    """The constants that hold each stretch of memory: a weight, its copies in a plan, and its folded transposes."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._values: dict[Span | None, list[Value]] = collections.defaultdict(list)
        for value in set(values):
            if value.is_constant and (array := value.contents_in_memory) is not None:
                self._values[_span(array)].append(value)

    def release(self, span: Span, rebuild: Callable[[], np.ndarray]) -> None:
        """`rebuild` gives the memory's elements, flat."""
        for value in self._values.pop(span, ()):
            if (array := value.contents_in_memory) is not None:
                layout = array.shape, array.dtype, array.strides
                value.contents = functools.partial(_restore, weakref.ref(array), rebuild, layout)


def _restore(original: Callable[[], Any], rebuild: Callable[[], np.ndarray], layout: tuple[Any, ...]) -> np.ndarray:
    if (array := original()) is None:
        array = np.ndarray(layout[0], layout[1], rebuild(), strides=layout[2])
        array.flags.writeable = False
    return array


def allocate_constants(region: Region) -> None:
    """Give memory to what the setup makes for the runs: in order of use, so that prefetching runs on into the next."""
    read = (view.buffer for launch in region.launches for view in launch.reads)
    kept = [buffer for buffer in dict.fromkeys(read) if buffer.is_constant and buffer.data is None]
    sizes: list[Any] = [-(-buffer.nbytes // CACHE_LINE) * CACHE_LINE for buffer in kept]
    block = memory.permanent(sum(sizes))
    for buffer, start, size in zip(kept, itertools.accumulate(sizes, initial=0), sizes):
        buffer.data = block[start : start + size].view(buffer.dtype)


def run_setup(region: Region, run: Callable[[int], None], holders: Holders) -> None:
    """`run` runs the setup launch with that index."""
    needed = {view.buffer for launch in region.launches for view in launch.reads}
    last_reader = {view.buffer: launch for launch in region.setup for view in launch.reads}
    for index, launch in enumerate(region.setup):
        run(index)
        _release_source(launch, holders)
        for view in launch.reads:
            if last_reader[view.buffer] is launch and view.buffer not in needed:
                view.buffer.data = None


def _release_source(launch: Launch, holders: Holders) -> None:
    if launch.packs is None:
        return
    source, packed, panel_axis = launch.packs
    array, panels = source.buffer.data, packed.buffer.data
    if array is None or panels is None or source.is_broadcast or source.size != array.size:
        return
    if (span := _span(array)) is not None:
        holders.release(span, functools.partial(_unpack, _strided(packed, panels), panel_axis, source))


def _unpack(panels: np.ndarray, panel_axis: int, source: View) -> np.ndarray:
    flat = memory.permanent(source.size * source.dtype.itemsize).view(source.dtype)  # type: ignore[arg-type]
    rows = np.moveaxis(panels, panel_axis, -2)
    _strided(source, flat)[...] = rows.reshape(*rows.shape[:-2], -1)[..., : source.dims[-1]]
    return flat


def _strided(view: Any, flat: np.ndarray) -> np.ndarray:
    strides = [stride * flat.itemsize for stride in view.strides]
    return np.ndarray(view.dims, flat.dtype, flat, view.offset * flat.itemsize, strides)
