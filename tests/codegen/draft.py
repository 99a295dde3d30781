"""A random graph in the making: its values so far, and how to make up feeds for it."""

import contextlib
import math
import random

import numpy as np

import opruntime
from opruntime.ir import dims

F32, F64, BOOL, I64 = map(np.dtype, (np.float32, np.float64, np.bool_, np.int64))
DTYPES = [F32] * 12 + [F64] * 3 + [BOOL, I64, *map(np.dtype, ("int8", "uint8", "int16", "int32", "float16"))]
SYMBOLS = [dims.named(name) for name in "abcd"]
SMALL_SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 33]
LARGE_SIZES = [*SMALL_SIZES, 24, 32, 48, 63, 64, 65, 100, 129, 200, 300, 1100, 4200]


class UnsuitableError(Exception):
    """A move does not fit the values that it drew."""


def need(condition):
    if not condition:
        raise UnsuitableError


class Draft(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.b = opruntime.Builder()
        self.symbolic, is_large = self.chance(0.7), self.chance(0.2)
        self.sizes, self.most_elements = (LARGE_SIZES, 300_000) if is_large else (SMALL_SIZES, 10_000)
        self.float_dtype = self.choices([F32, F64, np.dtype(np.float16)], [16, 3, 1])[0]
        self.values = []
        self.inputs = {}
        """For each input's name: its dtype, its sizes as formulas, and for indices the length of their axis."""
        self.meanings = {}
        """The formula that each input's anonymous size stands for."""

    def chance(self, probability):
        return self.random() < probability

    def size(self):
        return self.choice(SYMBOLS) if self.symbolic and self.chance(0.45) else self.choice(self.sizes)

    def shape(self, rank):
        return [self.size() for _ in range(rank)]

    def axis(self, x):
        need(x.rank)
        return self.randrange(-x.rank, x.rank)

    def axes(self, x):
        need(x.rank)
        return self.sample(range(x.rank), self.randint(1, x.rank))

    # Values

    def pick(self, ranks=range(6), floats=False):
        """A recent value, as a rule, so that chains and shared values both arise."""
        fitting = [v for v in self.values if v.rank in ranks and (not floats or v.dtype.kind == "f")]
        if fitting and self.chance(0.93):
            return fitting[-1] if self.chance(0.6) else self.choice(fitting)
        dtype = self.float_dtype if floats or self.chance(0.5) else self.choice(DTYPES)
        self.values.append(self.input(dtype, self.shape(self.choice(ranks))))
        return self.values[-1]

    def operand(self, dtype, sizes, constant=0.5):
        """A value of this type: an earlier one, a constant, an input, or an input seen through a Transpose."""
        self.check_size(sizes)
        earlier = [v for v in self.values if v.dtype == dtype and v.dims == tuple(sizes)]
        if earlier and self.chance(0.6):
            return self.choice(earlier)
        if len(sizes) > 1 and self.chance(0.15):
            order = self.sample(range(len(sizes)), len(sizes))
            turned = self.operand(dtype, [sizes[axis] for axis in order], constant)
            return self.b.Transpose(turned, perm=np.argsort(order))
        if all(isinstance(size, int) for size in sizes) and self.chance(constant):
            return self.b.constant(self.array(dtype, sizes))
        return self.input(dtype, sizes)

    def partner(self, x, dtype=None):
        """An operand that broadcasts with x."""
        sizes = list(x.dims)
        if self.chance(0.5):
            sizes = [1 if self.chance(0.4) else size for size in sizes][self.randint(0, x.rank) * self.chance(0.5) :]
        if self.chance(0.15):
            sizes = [self.size() if size == 1 and size == own else size for size, own in zip(sizes, x.dims)]
        return self.operand(dtype or x.dtype, sizes)

    def input(self, dtype, sizes, bound=None):
        self.check_size(sizes)
        need(all(map(self.is_foreseeable, [*sizes, bound])))
        declared = [size if isinstance(size, int) or dims.as_symbol(size) else None for size in sizes]
        value = self.b.input(f"x{len(self.inputs)}", dtype, declared)
        self.meanings.update((dims.as_symbol(own), size) for own, size in zip(value.dims, sizes) if own != size)
        self.inputs[value.name] = (dtype, sizes, bound)
        return value

    def is_foreseeable(self, size):
        return all(symbol.name or symbol in self.meanings for symbol in dims.symbols(size))

    def check_size(self, sizes):
        small = self._with_meanings(dict.fromkeys(map(dims.as_symbol, SYMBOLS), 3))
        need(math.prod(_evaluate(size, small) for size in sizes) <= self.most_elements)

    def array(self, dtype, shape, special=False):
        if dtype.kind == "f":
            whole = self.chance(0.15)  # which makes ties
            array = np.array(self.numbers.integers(-3, 4, shape) if whole else self.numbers.normal(size=shape), float)
            for _ in range(self.randint(1, 3) if special and array.size else 0):
                array.flat[self.randrange(array.size)] = self.choice([np.nan, np.inf, -np.inf, 0.0, -0.0])
            return array.astype(dtype)
        high = 2 if dtype == BOOL else 2**62 if special else 6
        return np.array(self.numbers.integers(0 if dtype == BOOL else -high, high, shape)).astype(dtype)

    # Feeds

    def feeds(self):
        """Mostly valid feeds. Some have a size that only broadcasts, or that is wrong."""
        sizes, special = self._symbol_values(), self.chance(0.15)
        odd_one = self.choice(list(self.inputs)) if self.inputs and self.chance(0.1) else None
        feeds = {}
        for name, (dtype, formulas, bound) in self.inputs.items():
            shape = [_evaluate(size, sizes) for size in formulas]
            if name == odd_one and (open_axes := [i for i, size in enumerate(formulas) if not isinstance(size, int)]):
                axis = self.choice(open_axes)
                shape[axis] = self.choice([1, 1, shape[axis] + 1])
            if bound is None:
                feeds[name] = self._laid_out(self.array(dtype, shape, special and self.chance(0.5)))
            else:
                length = max(_evaluate(bound, sizes), 1) + (name == odd_one)
                feeds[name] = np.array(self.numbers.integers(-length, length, shape), dtype)
        return feeds

    def _symbol_values(self):
        chosen = {dims.as_symbol(size): 0 if self.chance(0.02) else self.choice(self.sizes) for size in SYMBOLS}
        tensors = [value.dims for value in self.values] + [formulas for _, formulas, _ in self.inputs.values()]
        while True:
            sizes = self._with_meanings(chosen)
            largest = max(math.prod(_evaluate(size, sizes) for size in shape) for shape in tensors)
            if largest <= self.most_elements or max(chosen.values()) <= 3:
                return sizes
            chosen[max(chosen, key=chosen.get)] //= 2

    def _with_meanings(self, named):
        sizes = dict(named)
        for symbol, formula in self.meanings.items():
            sizes[symbol] = _evaluate(formula, sizes)
        return sizes

    def _laid_out(self, array):
        if array.ndim and self.chance(0.15):
            array = np.asfortranarray(array) if self.chance(0.5) else np.repeat(array[..., ::-1], 2, -1)[..., ::-2]
        array.flags.writeable = self.chance(0.7)
        return array


def _evaluate(size, sizes):
    with contextlib.suppress(ZeroDivisionError):
        return max(dims.evaluate(size, dict.fromkeys(dims.symbols(size), 8) | sizes), 0)  # data decides the others
    return 0
