"""Seeded mutation of models: whatever the damage, loading and running either works or raises opruntime.Error.

For a long run, in subprocesses so that a crash shows: python -m tests.formats.test_mutations --cases 100000
"""

import argparse
import concurrent.futures
import contextlib
import functools
import random
import resource
import signal
import subprocess
import sys
import traceback
from unittest import mock

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.formats.caffe2.arguments import make_argument
from opruntime.formats.caffe2.operators import translations
from tests.caffe2 import nets
from tests.formats.models import case_feeds, floats, node_cases, parse

NUMBERS = (0, 1, -1, 2, -2, 3, 5, 64, 65, 1000, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63))
SMALL_LIMITS = {"tensor_bytes": 1 << 20, "folded_bytes": 1 << 20, "expanded_nodes": 2000}
CPU_SECONDS = 5  # for one case; a Loop may be endless, and anything else that takes this long is a fault

WITH_FUNCTIONS = parse(
    """g (float[2] x, bool c) => (float[2] y) <float[2] w = {1, 2}> {
        h = local.outer <s = 0.25> (x)
        y = If <then_branch = a () => (float[2] t) { t = local.leak(h) }, else_branch = b () => (float[2] w) {}> (c)
    }""",
    functions="""
        <domain: "local", opset_import: ["": 9]> leak <s: float = 0.5> (x) => (y) { y = Elu <alpha: float = @s> (x) }
        <domain: "local", opset_import: ["local": 1]> outer <s> (x) => (y) { y = local.leak <s: float = @s> (x) }""",
)


@functools.cache
def originals():
    """Small models with their feeds, in groups by operator so that each gets a like share."""
    groups = {"functions": [(WITH_FUNCTIONS, {"x": floats(-1, 1), "c": np.array(True)})]}
    for _, case in sorted(node_cases().items()):
        feeds = case_feeds(case)
        if case.model.ByteSize() < 4000 and all(getattr(x, "size", 0) < 2000 for x in feeds.values()):
            groups.setdefault(case.model.graph.node[-1].op_type, []).append((case.model, feeds))
    return list(groups.values())


def _fields(message):
    """Every (message, field) inside this one that holds something."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type is not None:
            for child in value if field.is_repeated else [value]:
                yield from _fields(child)


def _another(rng, value, words):
    if isinstance(value, int):
        return rng.choice((*NUMBERS, value + 1, value - 1, rng.randrange(30)))
    if isinstance(value, float):
        return rng.choice((0.0, -1.0, 1e30, float("nan"), float("inf")))
    if isinstance(value, str):
        return rng.choice(words)
    if rng.random() < 0.5 and len(value) % 8 == 0 and value:
        start = 8 * rng.randrange(len(value) // 8)
        return value[:start] + np.int64(rng.choice(NUMBERS)).tobytes() + value[start + 8 :]
    return rng.choice((b"", value[:-1], value * 2, b"\xff"))


def change_a_field(rng, model):
    places = list(_fields(model))
    words = ["", *(getattr(owner, f.name) for owner, f in places if f.type == f.TYPE_STRING and not f.is_repeated)]
    owner, field = rng.choice(places)
    value = getattr(owner, field.name)
    if rng.random() < 0.15 or (field.message_type is not None and not field.is_repeated):
        owner.ClearField(field.name)
    elif not field.is_repeated:
        setattr(owner, field.name, _another(rng, value, words))
    elif rng.random() < 0.25:
        del value[rng.randrange(len(value))]
    elif field.message_type is not None or rng.random() < 0.25:
        value.append(rng.choice(value))
    else:
        position = rng.randrange(len(value))
        value[position] = _another(rng, value[position], words)


def change_the_opset(rng, model):
    rng.choice(model.opset_import).version = rng.randint(1, onnx.defs.onnx_opset_version())


def change_the_operator(rng, model):
    rng.choice(model.graph.node).op_type = rng.choice(rng.choice(originals()))[0].graph.node[-1].op_type


def add_an_attribute(rng, model):
    node = rng.choice(model.graph.node)
    if onnx.defs.has(node.op_type, node.domain):
        name, formal = rng.choice(sorted(onnx.defs.get_schema(node.op_type, node.domain).attributes.items()))
        numbers = rng.choices(NUMBERS, k=rng.randint(1, 4))
        value = {"INT": numbers[0], "INTS": numbers, "FLOAT": float(numbers[0])}.get(formal.type.name, "other")
        kept = [attribute for attribute in node.attribute if attribute.name != name]
        node.ClearField("attribute")
        node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])


def damage_bytes(rng, data):
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice((1, 1, 1, 4, len(data)))
    return data[:start] + rng.randbytes(rng.choice((0, 1, 1, 1, 4))) + data[end:]


def mutant(seed):
    """A damaged model's bytes, and the feeds that suited the original."""
    rng = random.Random(seed)
    original, feeds = rng.choice(rng.choice(originals()))
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for info in list(model.graph.input):  # as initializers, the feeds are open to damage too
        if isinstance(feeds[info.name], np.ndarray) and rng.random() < 0.4:
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds[info.name], info.name))
            model.graph.input.remove(info)
    if rng.random() < 0.2:
        return damage_bytes(rng, model.SerializeToString()), feeds
    changes = (change_a_field, change_the_opset, change_the_operator, add_an_attribute)
    for change in rng.choices(changes, weights=(6, 2, 1, 3), k=rng.randint(1, 2)):
        with contextlib.suppress(ValueError, TypeError, IndexError):  # the change does not apply here
            change(rng, model)
    return model.SerializeToString(), feeds


CAFFE2_ARGUMENTS = "kernel kernels stride stride_h pad pads pad_t legacy_pad group axis axis_w adj size is_test shape"


def caffe2_mutant(seed):
    """The bytes of a Caffe2 net and of its init net, one of them damaged, and the feeds that suited the original."""
    rng = random.Random(seed)
    case = rng.choice([case for case in nets.CASES if case.startswith("net_")] if rng.random() < 0.3 else nets.CASES)
    pair = [nets.with_gradient_operators(case)[0].Proto(), nets.recorded_net(case, "init_net")]
    victim, how = rng.choice([0, 0, 0, 1]) if pair[1].op else 0, rng.random()
    op = rng.choice(pair[victim].op)
    if how < 0.4:
        with contextlib.suppress(ValueError, TypeError, IndexError):
            change_a_field(rng, pair[victim])
    elif how < 0.5:
        op.type = rng.choice(sorted(translations()))
    elif how < 0.8:
        name = rng.choice(CAFFE2_ARGUMENTS.split())
        value = rng.choices(NUMBERS, k=rng.randint(1, 4)) if name.endswith(("s", "shape")) else rng.choice(NUMBERS)
        kept = [argument for argument in op.arg if argument.name != name]
        op.ClearField("arg")
        op.arg.extend([*kept, make_argument(name, value)])
    data = [net.SerializeToString() for net in pair]
    if how >= 0.8:
        data[victim] = damage_bytes(rng, data[victim])
    return *data, nets.recording(case)[0]


class OutOfTime(BaseException):
    pass


@contextlib.contextmanager
def cpu_allowance():
    def stop(*_):
        raise OutOfTime

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def _ran_out_of_memory(error):
    return error is not None and (isinstance(error, MemoryError) or _ran_out_of_memory(error.__context__))


def survives(seed):
    """Whether the mutant ran to the end. It raises whatever is not an opruntime.Error."""
    data, *init, feeds = caffe2_mutant(seed) if seed % 8 == 7 else mutant(seed)
    try:
        with mock.patch.multiple(opruntime.limits, **SMALL_LIMITS), cpu_allowance():
            graph = opruntime.load(data, *init)
            given = {value.name: feeds[value.name] for value in graph.inputs if value.name in feeds}
            opruntime.Session(graph, threads=1).run(None, given)
            opruntime.to_onnx(graph)
    except opruntime.Error as error:
        assert not _ran_out_of_memory(error), f"an allocation was not checked against the limit: {error}"
        return False
    except OutOfTime:
        if b"Loop" not in data:
            raise
    return True


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_only_errors_come_out(first):
    ran = sum(map(survives, range(first, first + 250)))
    assert 25 < ran < 225  # the damage is neither always fatal nor always harmless


def _work(seeds):
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    for seed in seeds:
        print(seed, flush=True)
        try:
            survives(seed)
        except (Exception, OutOfTime):
            print(f"case {seed} failed:\n{traceback.format_exc(limit=-3)}", file=sys.stderr, flush=True)


def _supervise(seeds):
    """Run the cases in a subprocess, and in another after each crash. Gives the number that failed."""
    failures = 0
    while seeds:
        options = ["--in-process", "--first", str(seeds.start), "--cases", str(len(seeds))]
        child = subprocess.run([sys.executable, "-m", __spec__.name, *options], capture_output=True, text=True)
        print(child.stderr, end="")
        last = int(child.stdout.split()[-1])
        failures += child.stderr.count(" failed:\n") + (child.returncode != 0)
        if child.returncode:
            print(f"case {last} ended its process with status {child.returncode}")
        seeds = range(last + 1, seeds.stop)
    return failures


def main(batch=5000):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--in-process", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.cases)
    if options.in_process:
        return _work(seeds)
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        failures = sum(pool.map(_supervise, (seeds[start : start + batch] for start in range(0, len(seeds), batch))))
    print(f"{failures} of {len(seeds)} cases failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
