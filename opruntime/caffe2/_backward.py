"""Writing a net's backward pass as operator defs. This only names blobs; their translations do the calculus."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from opruntime.caffe2._errors import NetValueError
from opruntime.errors import Error, did_you_mean
from opruntime.formats.caffe2 import table
from opruntime.formats.caffe2.arguments import make_argument
from opruntime.formats.caffe2.messages import OperatorDef
from opruntime.formats.caffe2.translator import blaming, checked_translation

Version: TypeAlias = tuple[str, int]
"""A blob, and how many times it had been written."""


def backward_pass(
    ops: Sequence[Any], seeds: Mapping[str, str | None], skip: int = 0
) -> tuple[list[Any], dict[str, str]]:
    """The gradient operators for all but the first `skip` operators, and each blob's gradient. None seeds with ones."""
    sweep = _Sweep(ops)
    for blob, seed in seeds.items():
        sweep.seed(blob, seed)
    for position in reversed(range(skip, len(ops))):
        _check_stop_is_used(ops, position, seeds)
        with blaming(position, ops[position]):
            sweep.step(position)
    for version in list(sweep.shares):
        sweep.total(version)
    return sweep.written, sweep.gradients


def _check_stop_is_used(ops: Sequence[Any], position: int, seeds: Iterable[str]) -> None:
    op = ops[position]
    if op.type != "StopGradient" or op.output == op.input:
        return
    if {*seeds, *(blob for later in ops[position + 1 :] for blob in later.input)}.isdisjoint(op.output):
        raise NetValueError(
            f"nothing reads StopGradient's output {list(op.output)}; to cut a blob off, write it in place"
        )


class _Sweep:
    def __init__(self, ops: Sequence[Any]) -> None:
        self.written: list[Any] = []
        self.gradients: dict[str, str] = {}
        """For each blob, the gradient of its earliest version so far."""
        self.shares: dict[Version, list[str]] = defaultdict(list)
        """The blobs that add up to the gradient of each version whose writer is still to come."""
        self._ops = ops
        self._writes: Counter[str] = Counter()
        self._versions: list[dict[str, list[Version]]] = []
        for op in ops:
            inputs = [(blob, self._writes[blob]) for blob in op.input]
            self._writes.update(op.output)
            self._versions.append({"x": inputs, "y": [(blob, self._writes[blob]) for blob in op.output]})
        self._forward_blobs = {blob for op in ops for blob in (*op.input, *op.output)}

    def seed(self, blob: str, seed: str | None) -> None:
        if blob not in self._forward_blobs:
            raise Error(f"the net has no blob {blob!r} to differentiate.{did_you_mean(blob, self._forward_blobs)}")
        seed = seed or self._fill(blob, f"{blob}_autogen_grad", 1.0)
        self.shares[blob, self._writes[blob]].append(seed)

    def step(self, position: int) -> None:
        op, versions = self._ops[position], self._versions[position]
        incoming = [self.total(version) for version in versions["y"]]
        if not any(incoming):
            return
        recipe = checked_translation(op).gradient
        recipe = recipe(op) if callable(recipe) else recipe
        if recipe is None:
            raise Error("it has no gradient")
        if recipe is table.STOPS:
            return
        for index, gradient in enumerate(incoming):
            if gradient and ("dy", index) not in recipe.sources:
                raise Error(f"it has no gradient for its output {op.output[index]!r}")
        inputs = [
            incoming[index] or self._fill(op.output[index], f"_{op.output[index]}_zero_grad", 0.0)
            if kind == "dy"
            else self._surviving(versions[kind][index])
            for kind, index in recipe.sources
        ]
        if recipe is table.PASSES:
            for version in versions["x"]:
                self.shares[version] += inputs
            return
        outputs = [
            f"_{op.input[0]}_grad_dims" if index is None else self._new_share(versions["x"][index])
            for index in recipe.writes
        ]
        self.written.append(_gradient_operator(op, recipe, inputs, outputs))

    def total(self, version: Version) -> str | None:
        """The blob that holds this version's whole gradient, after adding up its shares."""
        blob, shares = version[0], self.shares.pop(version, [])
        if not shares:
            return None
        self.gradients[blob] = shares[0]
        if len(shares) > 1:
            self.gradients[blob] = self._free_name(blob)
            self.written.append(OperatorDef(type="Sum", input=shares, output=[self.gradients[blob]]))
        return self.gradients[blob]

    def _surviving(self, version: Version) -> str:
        blob, writes = version
        if writes != self._writes[blob]:
            raise Error(f"its gradient needs {blob!r}, which is overwritten; give the new value another name")
        return blob

    def _new_share(self, version: Version) -> str:
        name = self._free_name(version[0])
        self.shares[version].append(name)
        return name

    def _free_name(self, blob: str) -> str:
        """`<blob>_grad`, unless that holds something that is still needed."""
        taken = {share for shares in self.shares.values() for share in shares}
        taken.update(gradient for other, gradient in self.gradients.items() if other != blob)
        names = itertools.chain([f"{blob}_grad"], (f"_{blob}_grad_autosplit_{n}" for n in itertools.count()))
        return next(name for name in names if name not in taken and name not in self._forward_blobs)

    def _fill(self, like: str, name: str, value: float) -> str:
        arguments = [make_argument("value", value), make_argument("dtype_of_input", True)]
        self.written.append(OperatorDef(type="ConstantFill", input=[like], output=[name], arg=arguments))
        return name


def _gradient_operator(forward: Any, recipe: table.Gradient, inputs: list[str], outputs: list[str]) -> Any:
    op = OperatorDef(type=recipe.type, name="", input=inputs, output=outputs, is_gradient_op=True)
    op.arg.extend(argument for argument in forward.arg if argument.name not in recipe.arguments)
    op.arg.extend(make_argument(name, value) for name, value in recipe.arguments.items() if value is not None)
    if forward.HasField("engine"):
        op.engine = forward.engine
    if forward.HasField("device_option"):
        op.device_option.CopyFrom(forward.device_option)
    return op
