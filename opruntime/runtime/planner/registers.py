"""Numbering a plan's values and constants, and turning its nodes into steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir import Node, Value
from opruntime.runtime.plan.constants import Constant, Constants, Packed
from opruntime.runtime.plan.launches import Launch, NodeInfo
from opruntime.runtime.plan.steps import NOTHING, NumpyStep, Plan, ShapeCheck, Step


class Registers(dict[Value, int]):
    """Values get their numbers as they are first asked for."""

    def __init__(self, inputs: Sequence[Value], constants: Constants) -> None:
        super().__init__((value, register) for register, value in enumerate(inputs, 1))
        self._input_names = tuple(value.name for value in inputs)
        self._describe = constants.describe
        self._constants: dict[Constant | tuple[Packed, int], int] = {}
        self._preset: list[tuple[int, int]] = []

    def __missing__(self, value: Value) -> int:
        self[value] = register = 1 + len(self)
        if value.is_constant and value.const is not None:
            self._preset.append((register, self.constant(value.const)))
        return register

    def constant(self, array: np.ndarray) -> int:
        return self._constants.setdefault(self._describe(array), len(self._constants))

    def packed(self, packed: Packed) -> int:
        """A new constant's number."""
        return self._constants.setdefault((packed, len(self._constants)), len(self._constants))

    def numpy_step(self, node: Node, **more: Any) -> NumpyStep:
        reads = tuple([NOTHING if value is None else self[value] for value in node.inputs])
        return NumpyStep(_detached(node), node_info(node), reads, tuple([self[y] for y in node.outputs]), **more)

    def plan(
        self,
        steps: Sequence[Step],
        outputs: Sequence[Value],
        setup: Sequence[Launch] = (),
        entry: ShapeCheck | None = None,
    ) -> Plan:
        results = tuple([self[value] for value in outputs])
        constants = tuple(key if isinstance(key, Constant) else key[0] for key in self._constants)
        preset = tuple(self._preset)
        return Plan(self._input_names, tuple(steps), results, 1 + len(self), constants, preset, tuple(setup), entry)


def node_info(node: Node) -> NodeInfo:
    own = node.origin or node
    return NodeInfo(node.op.name, node.name or own.output.name)


def _detached(node: Node) -> Node:
    """All that a kernel and its messages need of the node."""
    inputs = tuple([value and _stand_in(value) for value in node.inputs])
    origin = node.origin and Node(node.origin.op, (), {}, node.origin.name, (_stand_in(node.origin.output),))
    return Node(node.op, inputs, node.attrs, node.name, tuple(map(_stand_in, node.outputs)), origin=origin)


def _stand_in(value: Value) -> Value:
    copy = Value(None, value.name, value.type)  # type: ignore[arg-type]
    copy.is_constant = value.is_constant
    return copy
