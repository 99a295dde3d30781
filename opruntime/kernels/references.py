"""Pickles for the cache, in which an array is a reference to memory that the reader has already."""

import copyreg
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def dumps(value: object, refer: Callable[[np.ndarray], Any], reducers: Mapping[type, Any]) -> bytes:
    """`refer` gives what stands for an array of numbers, and `reducers` go before those of `copyreg`."""

    def reduce(array: np.ndarray) -> Any:
        return array.__reduce__() if array.dtype.hasobject else (_resolved, (refer(array),))

    writer = pickle.Pickler(stream := io.BytesIO())
    writer.dispatch_table = {**copyreg.dispatch_table, **reducers, np.ndarray: reduce}
    writer.dump(value)
    return stream.getvalue()


def loads(pickled: bytes, resolve: Callable[[Any], np.ndarray]) -> Any:
    return _Reader(pickled, resolve).load()


def _resolved(reference: Any) -> np.ndarray:
    """Names, in a pickle, the function that `loads` is given."""
    raise pickle.UnpicklingError("only references.loads can resolve a reference")


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, resolve: Callable[[Any], np.ndarray]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._resolve if found is _resolved else found
