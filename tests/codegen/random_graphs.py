"""Compare generated code with the NumPy tier on seeded random graphs.

    python -m tests.codegen.random_graphs --cases 100000     # in subprocesses, so that a crash names its seed
    python -m tests.codegen.random_graphs --show 1234        # one graph, printed, in this process

A case is one graph on one set of feeds.
"""

import argparse
import collections
import contextlib
import copy
import dataclasses
import faulthandler
import functools
import json
import os
import signal
import subprocess
import sys
import traceback
import zlib
from unittest import mock

import numpy as np

import opruntime
from opruntime import cache
from opruntime.codegen import compiler, language, machine, schedules
from opruntime.ir import TensorType
from opruntime.ir.registry import as_tuple
from opruntime.lowering import views
from opruntime.lowering.launchers import remaps
from opruntime.runtime import program
from opruntime.runtime.executor import native_steps, table
from opruntime.runtime.executor.python_steps import bound_kernel
from opruntime.runtime.planner import optimised, partition
from tests.codegen.moves import random_graph
from tests.runtime.models import numpy_kernel

_GRAPHS_IN_A_PROCESS = 200  # compiled code is never unloaded
_PATIENCE = 60  # seconds of CPU time for one case
_TRIALS = 24
_EXACT = """Add Sub Mul Div Neg Abs Sqrt Floor Ceil Round Sign Reciprocal Where Cast Identity Transpose Reshape Flatten
    Squeeze Unsqueeze Expand Tile Slice Concat Split Gather Pad PadImage Unfold Compress ConstantOfShape CheckShape
    """.split()  # noqa: SIM905
"""Operators that give the same bits on both tiers, from the same bits."""
_EXTREMES = {"Relu", "Clip", "Max", "Min", "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool"}
"""Operators that do so too, but for which of 0 and -0 they choose."""
_POINTWISE = {"Exp", "Log", "Sigmoid", "Tanh", "Erf", "Pow", "Softplus", "Softmax"}
"""Operators whose error is a share of each result, rather than of the largest."""


class _FourLanes(machine.Machine):
    """An x86 host that is given AArch64's code, so that this runs somewhere too."""

    is_x86 = False


def _in_host_instructions(k, name, like, *arguments, intrinsic=language.Function.intrinsic):
    if k.machine.triple.startswith("x86_64") and name == "aarch64.isb":
        name, arguments = "x86.sse2.pause", ()
    elif k.machine.triple.startswith("x86_64") and name == "aarch64.neon.tbl1.v16i8":
        name = "x86.ssse3.pshuf.b.128"
    return intrinsic(k, name, like, *arguments)


def _misjudged_axes(strides):
    """Which of two symbolic strides is the longer is a guess, and no result may depend on it."""
    moving = [axis for axis, stride in enumerate(strides) if stride != 0]
    return tuple(sorted(moving, key=lambda axis: zlib.crc32(str(strides[axis]).encode())))


def _machines():
    with mock.patch.dict(os.environ, OPRUNTIME_ISA="avx2"):
        narrow = machine.current()
    # A small cache cuts modest products into several chunks of depth.
    cramped = dataclasses.replace(machine.current(), level2_bytes=1 << 14)
    return [machine.current(), machine.current(), cramped, narrow, narrow, _FourLanes(**vars(narrow))]


def check_graph(seed, feed_count, tally):
    """Raise an AssertionError if the tiers differ. `tally` counts cases, and how the plans fared."""
    graph, draft = random_graph(seed)
    with _generated_code(draft, tally):
        plain = _outcome(opruntime.Session, graph, 1, "numpy")
        twin, folded_bytes = copy.deepcopy(graph), draft.choice([-(2**60), *[2**30] * 4])
        tuned = _session(twin, draft.randint(1, 3), folded_bytes)
        if isinstance(plain, opruntime.Error):
            return
        assert not isinstance(tuned, opruntime.Error), f"only the optimised plan was refused: {tuned}"
        results = []
        for _ in range(feed_count if draft.symbolic else max(feed_count // 4, 2)):
            feeds = draft.feeds()
            try:
                outputs = _check_case(graph, plain, tuned, feeds, tally)
            except Exception as error:
                error.add_note(f"seed {seed}, with { {name: x.shape for name, x in feeds.items()} }")
                raise
            results += [(feeds, outputs)] if outputs and len(results) < 4 else []
        if draft.chance(0.3):
            tuned = _session(twin, draft.randint(1, 3), folded_bytes)
        for feeds, outputs in results:
            again = tuned.run(None, feeds)
            assert all(a.tobytes() == b.tobytes() for a, b in zip(again, outputs)), f"seed {seed} gave other bits"
        for own, original in zip(twin.constants, graph.constants):
            assert own.const.tobytes() == original.const.tobytes(), f"seed {seed} lost the weight {own.name}"


def _session(graph, threads, folded_bytes):
    """Constants that are not folded are computed by the plan's setup."""
    with mock.patch.object(opruntime.limits, "folded_bytes", folded_bytes):
        return _outcome(opruntime.Session, graph, threads)


def _check_case(graph, plain, tuned, feeds, tally):
    # A supervised run's watchdog starts again. Windows has none.
    if hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_PROF)[0]:
        signal.setitimer(signal.ITIMER_PROF, _PATIENCE)
    before = {name: x.tobytes() for name, x in feeds.items()}
    expected, actual = _outcome(plain.run, None, feeds), _outcome(tuned.run, None, feeds)
    tally["cases"] += 1
    assert before == {name: x.tobytes() for name, x in feeds.items()}, "a feed was written to"
    if isinstance(expected, opruntime.Error):
        tally["refused by both tiers"] += 1
        assert isinstance(actual, opruntime.Error), f"only the NumPy tier refused: {expected}"
        return None
    assert not isinstance(actual, opruntime.Error), f"only the optimised plan refused: {actual}"
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    for trial, spreads in enumerate(_spreads(graph, feeds, expected)):
        wrong = [_differences(got, wanted, 4 * spread) for got, wanted, spread in zip(actual, expected, spreads)]
        if trial == _TRIALS:
            wrong = [cells & ~_is_a_tie(cells, *rest) for cells, *rest in zip(wrong, actual, expected, spreads)]
        if not any(cells.any() for cells in wrong):
            tally["ill-conditioned"] += trial > 0
            return actual
    value, got, wanted, cells = next(row for row in zip(graph.outputs, actual, expected, wrong) if row[-1].any())
    assert got.shape == wanted.shape, f"{value.name} has shape {got.shape}, not {wanted.shape}"
    raise AssertionError(
        f"{value.name} differs in {cells.sum()} of {cells.size} cells, from {np.argwhere(cells)[0]}: "
        f"{got[cells][:4]} against {wanted[cells][:4]}"
    )


def _is_a_tie(cells, actual, expected, spread):
    """Whether rounding has moved more cells as far. Of many near a maximum, no trial may hit the same one."""
    if actual.shape != expected.shape or not cells.any():
        return np.False_
    farthest = _distance(actual, expected)[cells].max()
    return np.sum(np.isfinite(spread) & (4 * spread >= farthest)) > 2 * cells.sum()


def _outcome(function, *arguments):
    try:
        return function(*arguments)
    except opruntime.Error as error:
        return error


def _rounding(dtype):
    return np.finfo(dtype).eps * (2 if dtype == np.float16 else 16)


def _largest(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _distance(a, b):
    """How far apart each pair is: zero for two NaNs, and infinite for one. Even a shape may hang on rounding."""
    if a.shape != b.shape:
        return np.array(np.inf)
    with np.errstate(all="ignore"):
        same = (a == b) | ((a != a) & (b != b))
        apart = np.abs(a.astype(np.float64) - b.astype(np.float64))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, np.maximum(apart, 1e-300)))


def _differences(actual, expected, allowance):
    if expected.dtype.kind == "f":
        allowance = allowance + 4 * _rounding(expected.dtype) * _largest(expected) + np.finfo(expected.dtype).tiny
    return np.asarray(_distance(actual, expected) > allowance)


def _spreads(graph, feeds, expected):
    """How far each result has moved, after each further run in which the inexact operators round differently.

    After a Floor, a Div or a comparison, that can be far.
    """
    spreads = [0.0] * len(expected)
    yield spreads
    noise = np.random.default_rng(0)
    for _ in range(_TRIALS):
        with np.errstate(all="ignore"):
            results = _run_disturbed(graph, noise, *(feeds.get(value.name) for value in graph.inputs))
        spreads = [np.maximum(spread, _distance(y, wanted)) for spread, y, wanted in zip(spreads, results, expected)]
        yield spreads


def _run_disturbed(graph, noise, *feeds):
    arrays = {value: value.const for value in graph.constants} | dict(zip(graph.inputs, feeds))
    for node in graph.nodes:
        bodies = {name: functools.partial(_run_disturbed, body, noise) for name, body in node.subgraphs.items()}
        compute = bound_kernel(node, bodies) if bodies else numpy_kernel(node)
        inputs = [value and arrays[value] for value in node.inputs]
        for value, result in zip(node.outputs, as_tuple(compute(*inputs))):
            is_tensor = isinstance(value.type, TensorType)
            arrays[value] = _disturbed(node, inputs, np.asarray(result, value.dtype), noise) if is_tensor else result
    return [arrays[value] for value in graph.outputs]


def _disturbed(node, inputs, result, noise):
    if node.op.name in _EXACT or node.subgraphs or result.dtype.kind != "f":
        return result
    result = np.where(result == 0, result.dtype.type(noise.choice([0.0, -0.0])), result)
    if node.op.name in _EXTREMES:
        return result
    if node.op.name in ("ConvTranspose", "ConvInputGradient") and not np.isfinite(inputs[1]).all():
        return np.full_like(result, np.nan)  # generated code also multiplies such a weight by the zeros round the image
    scale = np.abs(np.nan_to_num(result, posinf=0, neginf=0)).astype(np.float64)
    if node.op.name not in _POINTWISE:
        terms = [x for x in (result, *inputs) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
        summed = max(x.size for x in terms) / max(result.size, 1)
        scale = max(map(_largest, terms)) * max(summed**0.5 / 4, 1)
    error = _rounding(result.dtype) * scale
    disturbed = result + noise.uniform(-1, 1, result.shape) * noise.choice([1, 1, 1 / 16]) * error
    disturbed = np.where(error > 0, disturbed, result)
    if noise.random() < 0.25:  # terms may also cancel exactly
        disturbed = np.where(np.abs(result) < error, 0, disturbed)
    return np.asarray(disturbed, result.dtype)


@contextlib.contextmanager
def _generated_code(draft, tally):
    """Generate code for everything, with guard bytes, and count the times that a session quietly does without."""
    target = draft.choice(_machines())
    smallest_region = draft.choice([-1, -1, -1, -1, 200])  # the smaller ones fall to NumPy, so that stages alternate
    task_cycles = draft.choice([schedules.TASK_CYCLES, 100, 1])  # so that small problems are cut into many tasks too
    moving_axes = draft.choice([views._moving_axes] * 3 + [_misjudged_axes])
    make_plan, run_optimised = optimised.optimised_plan, program.Program._run_optimised
    run_step = native_steps.LinkedNativeStep.__call__

    def counted_plan(*arguments):
        try:
            return make_plan(*arguments)
        except Exception as error:
            tally[f"plans abandoned in {traceback.extract_tb(error.__traceback__)[-1].name}"] += 1
            raise

    def counted_run(*arguments):
        outputs = run_optimised(*arguments)
        tally["runs on the reference plan" if isinstance(outputs, str) else "runs on an optimised plan"] += 1
        return outputs

    def counted_step(*arguments):
        tally["native calls"] += 1
        run_step(*arguments)

    def counted_load(routines, target, load_all=compiler.load_all):
        tally.update(f"uses of {type(routine).__name__}" for routine in routines)
        return load_all(routines, target)

    with (
        mock.patch.object(compiler, "load_all", counted_load),
        mock.patch.object(views, "_moving_axes", moving_axes),
        mock.patch.object(machine, "current", lambda: target),
        mock.patch.object(machine, "why_unsupported", lambda _: None),  # four lanes are no real processor
        mock.patch.object(language.Function, "intrinsic", _in_host_instructions),
        mock.patch.object(schedules, "TASK_CYCLES", task_cycles),
        mock.patch.object(program, "TINY", 0),
        mock.patch.object(remaps, "SMALLEST_UNROLLED", draft.choice([0, 0, 2**60])),
        mock.patch.object(program.Program, "_run_optimised", counted_run),
        mock.patch.object(native_steps.LinkedNativeStep, "__call__", counted_step),
        mock.patch.object(table, "GUARD_BYTES", 256),
        mock.patch.object(partition, "SMALLEST_REGION", smallest_region),
        mock.patch.object(optimised, "optimised_plan", counted_plan),
        mock.patch.object(cache, "KEEPS_PLANS", False),
    ):
        yield


def _work(first, feed_count):
    """A subprocess's part: one line for each graph that it has finished."""
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # a hang ends the process too, and shows where it was
    for seed in range(first, first + _GRAPHS_IN_A_PROCESS):
        signal.setitimer(signal.ITIMER_PROF, _PATIENCE)
        tally = collections.Counter(graphs=1)
        try:
            check_graph(seed, feed_count, tally)
        except Exception as error:
            tally["failures"] += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            summary = " ".join(f"{error!r} {getattr(error, '__notes__', '')}".split())
            print(f"seed {seed}: {place.name}:{place.lineno}: {summary:.500}", file=sys.stderr)
        print(json.dumps(tally), flush=True)


def _supervise(seed, case_count, feed_count):
    tally = collections.Counter()
    while tally["cases"] < case_count:
        command = [sys.executable, "-m", __spec__.name, "--work", f"--seed={seed}", f"--feeds={feed_count}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
            for line in worker.stdout:
                tally.update(json.loads(line))
                seed += 1
                if tally["cases"] >= case_count:
                    worker.kill()
                    break
        if worker.returncode == 1:
            sys.exit("the worker could not start")
        if worker.returncode and tally["cases"] < case_count:
            print(f"seed {seed}: the process ended with status {worker.returncode}", file=sys.stderr)
            tally.update(cases=1, failures=1)
            seed += 1
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first graph")
    parser.add_argument("--feeds", type=int, default=160, help="for each graph with symbolic sizes")
    parser.add_argument("--show", type=int, metavar="SEED")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options, tally = parser.parse_args(), collections.Counter()
    if options.work:
        return _work(options.seed, options.feeds)
    if options.show is None:
        tally = _supervise(options.seed, options.cases, options.feeds)
    else:
        print(random_graph(options.show)[0], flush=True)
        check_graph(options.show, options.feeds, tally)
    print(*(f"{count:8} {what}" for what, count in tally.most_common()), sep="\n")
    return int(tally["failures"] > 0)


if __name__ == "__main__":
    sys.exit(main())
