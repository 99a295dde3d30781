"""Loading an ONNX file that has been loaded before, without onnx and without building its graph.

The cache holds the graph pickled, with references into the model's files in place of their tensors. `load` then gives a
deferred graph, which knows its digest, arrays and metadata: all that a Session needs if its plans are cached too.
"""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opruntime import cache, limits
from opruntime.formats.onnx.external_data import DataReader
from opruntime.ir import Graph, collector, registry
from opruntime.ir.pickling import FOR_THIS_VERSION
from opruntime.kernels import digests, mapped_files, memory, references
from opruntime.kernels.mapped_files import MappedFile

_MOST_OWN_BYTES = 1 << 26  # in the arrays that no file holds as they are
_FEWEST_BYTES = 1 << 16


def recall(path: Path | None, file: MappedFile) -> Graph | None:
    """`path` is None for a model that was given as bytes."""
    if _is_kept(file) and (entry := cache.read(_key(file), "plans")) is not None:
        with contextlib.suppress(Exception):  # loading it afresh says what is wrong, if anything is
            data_digests, listed, pickled = pickle.loads(entry)
            files = [file, *map(DataReader(path).file, data_digests)]
            if list(map(digests.of_file, files[1:])) == list(data_digests.values()):
                resolve = functools.partial(_resolve, [each.bytes for each in files])
                arrays, defaults, metadata = references.loads(listed, resolve)
                build = functools.partial(_build, pickled, arrays, resolve)
                return Graph.deferred(arrays, build, defaults=defaults, metadata=metadata).identified_by(_digest(files))
    return None


def remember(graph: Graph, file: MappedFile, data_files: Mapping[str, MappedFile]) -> None:
    """`data_files` are by their locations in the model."""
    if not _is_kept(file) or graph.has_custom_operators:  # a program's own functions may change
        return
    files = [file, *data_files.values()]
    graph.identified_by(_digest(files))
    if sum(array.nbytes for array in graph.arrays if mapped_files.locate(array) is None) <= _MOST_OWN_BYTES:
        refer = functools.partial(_refer, {each: number for number, each in enumerate(files)})
        numbers = {id(array): number for number, array in enumerate(graph.arrays)}
        listed = references.dumps((graph.arrays, graph.defaults, graph.metadata), refer, {})
        pickled = references.dumps(
            graph, lambda array: numbers[id(array)] if id(array) in numbers else refer(array), FOR_THIS_VERSION
        )
        data_digests = {location: digests.of_file(each) for location, each in data_files.items()}
        cache.write(_key(file), pickle.dumps((data_digests, listed, pickled)), "plans")


def _is_kept(file: MappedFile) -> bool:
    """A program that passes a few bytes has made them with onnx, most likely, and may make thousands more."""
    return cache.KEEPS_PLANS and (bool(file.path.name) or file.signature.size >= _FEWEST_BYTES)


@collector.paused()
def _build(pickled: bytes, arrays: Sequence[np.ndarray], resolve: Callable[[Any], np.ndarray]) -> Graph:
    return references.loads(pickled, lambda given: arrays[given] if isinstance(given, int) else resolve(given))


def _key(file: MappedFile) -> str:
    bounds = limits.tensor_bytes, limits.nesting_depth, limits.expanded_nodes
    return "g" + hashlib.sha256(repr((cache.version(), _digest([file]), bounds)).encode()).hexdigest()


def _digest(files: Sequence[MappedFile]) -> str:
    """The extension decides how a file is read, and a custom operator may take the place of a vendor's."""
    return repr((files[0].path.suffix.lower(), registry.custom_names(), *map(digests.of_file, files)))


def _refer(numbers: Mapping[MappedFile, int], array: np.ndarray) -> tuple[Any, ...]:
    """Where the array lies in a file, or else its bytes. It keeps its strides, which plans rely on."""
    if (place := mapped_files.locate(array)) is not None:
        return numbers[place[0]], array.shape, array.dtype, place[1], array.strides
    own = memory.of(array)
    return own.tobytes(), array.shape, array.dtype, array.ctypes.data - own.ctypes.data, array.strides


def _resolve(files: Sequence[np.ndarray], reference: tuple[Any, ...]) -> np.ndarray:
    source, shape, dtype, offset, strides = reference
    return np.ndarray(shape, dtype, files[source] if isinstance(source, int) else source, offset, strides)
