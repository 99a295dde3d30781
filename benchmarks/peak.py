"""Each large transformer's multiply-adds as a share of the processor's measured peak, on one thread.

The peak is a loop of nothing but the matrix tile's multiply-add, on registers. Each launch keeps its best time, and its
work is counted as the direct sum's, so a form that saves multiplications can pass 100%.
"""

import collections
import ctypes
import time

import numpy as np

import opruntime
from benchmarks import command
from benchmarks.models import MODELS
from opruntime.codegen import compiler, machine
from opruntime.codegen.kernel import Routine
from opruntime.codegen.kinds.integer_tile import choose_integer_tile
from opruntime.codegen.kinds.tile import Tile, choose_tile
from opruntime.codegen.language import F32, Function
from opruntime.codegen.structs import Struct

NAMES = ("vit", "whisper", "distilgpt2", "minilm", "minilm_int8")
_STEPS, _RUNS = 200_000, 5


class Spin(Struct, Routine):
    """Each sum is an operand of its own next step, so that the compiler can lift nothing out of the loop."""

    tile: Tile
    parameter_count = 1

    def emit(self, k: Function) -> None:
        tile, memory = self.tile, k.at(k.parameters[0], self.tile.dtype)
        places = [memory + index * tile.lanes for index in range(tile.rows * tile.vectors + 1)]
        factor, *sums = (k.variable(place.load(tile.lanes)) for place in places)
        with k.loop(0, _STEPS):
            for total in sums:
                total.value = tile.multiply_add(total.value, factor.value, total.value)
        for place, total in zip(places, sums):
            place.store(total.value)


def peak(tile: Tile) -> float:
    """Operations a second, counting a multiply-add as two."""
    spin = ctypes.CFUNCTYPE(None, ctypes.c_int64)(compiler.load(Spin(tile), machine.current()).address)
    zeros, seconds = np.zeros((tile.rows + 1) * tile.width, tile.dtype), []
    for _ in range(100):
        start = time.perf_counter()
        spin(zeros.ctypes.data)
        seconds.append(time.perf_counter() - start)
    return 2 * _STEPS * tile.rows * tile.width * tile.products_per_element / min(seconds)


def main() -> None:
    names = command.select(NAMES, command.row_parser(__doc__).parse_args().filters)
    host = machine.current()
    floats, integers = peak(choose_tile(host, F32, 256)), peak(choose_integer_tile(host, 256, reduced_range=True))
    print(f"{host.cpu}: {floats / 1e9:.0f} GFLOP/s in float32, {integers / 1e9:.0f} GOP/s in 8 bits\n")
    print("| | ms | Products: share of the time | of the peak | Attention: share of the time | of the peak |")
    print("| --- |" + " ---: |" * 5)
    for name in names:
        session, feeds = opruntime.Session(opruntime.load(MODELS[name].path()), threads=1), MODELS[name].feeds()
        seconds, flops = collections.defaultdict[str, float](float), collections.Counter[str]()
        for timings in zip(*(session._trace(None, feeds) for _ in range(_RUNS))):
            operators = {node.operator for node in timings[0].nodes}
            part = "attention" if "Attend" in operators else "products" if timings[0].flops else "other"
            seconds[part] += min(timing.seconds for timing in timings)
            flops[part] += timings[0].flops
        total, peaks = sum(seconds.values()), {"products": integers if "int8" in name else floats, "attention": floats}
        cells = [f"{seconds[p] / total:.0%} | {flops[p] / seconds[p] / most:.0%}" for p, most in peaks.items()]
        print(f"| {name} | {total * 1e3:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
