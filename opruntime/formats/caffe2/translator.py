"""From operators on mutable blobs to SSA values."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opruntime.errors import Error
from opruntime.formats.caffe2 import operators, table
from opruntime.formats.caffe2.arguments import Arguments
from opruntime.formats.caffe2.derivatives import as_outputs
from opruntime.formats.caffe2.messages import NetDef
from opruntime.ir import Builder, Value
from opruntime.ir.builder import KERNEL_FAULTS
from opruntime.ir.shapes import printable


@contextlib.contextmanager
def blaming(position: int, op: Any) -> Iterator[None]:
    """Names the operator in whatever goes wrong."""
    try:
        yield
    except KERNEL_FAULTS as error:
        name = op.name or next(iter(op.output), "")
        label = f"operator {position} ({printable(str(op.type))} {name!r})"
        raise Error(f"{label}: {error}") from (error.__cause__ if isinstance(error, Error) else error)


def checked_translation(op: Any) -> table.Translation:
    """The operator's record, if the operator has as many inputs and outputs as that allows."""
    translation = operators.lookup(op.type)
    for side, blobs, (least, most) in (
        ("inputs", op.input, translation.inputs),
        ("outputs", op.output, translation.outputs),
    ):
        if not least <= len(blobs) <= most:
            allowed = least if least == most else f"at least {least}" if most == table.MANY else f"{least} to {most}"
            raise Error(f"the number of its {side} must be {allowed}, not {len(blobs)}")
        if not all(isinstance(blob, str) and blob for blob in blobs):
            raise Error(f"the names of its {side} must be text that is not empty, but are {list(blobs)}")
    return translation


class Translator:
    """Translates one net. Give `blobs` a value for each blob that it reads first, then call `translate`.

    A blob's last version keeps its plain name unless an input or weight has that; the others are `<blob>_v<n>`.
    """

    def __init__(self, net: Any, start: int = 0, into: Builder | None = None) -> None:
        """`start` is the position of the first operator, where the net is a part of another. A subnet goes `into`
        its caller's Builder, and names no values.
        """
        self._start, self._is_subnet = start, into is not None
        self.b = into or Builder(net.name if isinstance(net.name, str) and net.name else "net")
        self.blobs: dict[str, Value] = {}
        """Each blob's newest version."""
        self._net = net
        self._writes = Counter(blob for op in net.op for blob in op.output)
        self._written: Counter[str] = Counter()
        self.b.reserve([*self._writes, *(blob for op in net.op for blob in op.input)])

    def translate(self) -> None:
        for position in range(len(self._net.op)):
            self.translate_operator(position)

    def translate_operator(self, position: int) -> None:
        b, op = self.b, self._net.op[position]
        with blaming(self._start + position, op):
            translation = checked_translation(op)
            b.node_name = op.name if isinstance(op.name, str) and op.name else next(iter(op.output), "")
            b.makes_gradient = op.is_gradient_op
            call = table.Call(b, op.type, Arguments(op.arg), len(op.output), _translate_subnet, self._seed(position))
            outputs = as_outputs(translation.build(call, *self.values(op.input)))
            if len(outputs) < len(op.output):
                raise Error(f"with these arguments it has {len(outputs)} outputs, not {len(op.output)}")
            for blob, value in zip(op.output, outputs):
                # A graph forgets a constant that no node reads, and every blob must stay fetchable.
                value = b.Identity(value) if value.is_constant else value
                self.blobs[blob] = value if self._is_subnet else b.rename(value, self._next_name(blob))

    def values(self, blobs: Sequence[str]) -> list[Value]:
        for blob in blobs:
            if blob not in self.blobs:
                raise Error(f"nothing provides the blob {blob!r}")
        return [self.blobs[blob] for blob in blobs]

    def _next_name(self, blob: str) -> str:
        self._written[blob] += 1
        if self._written[blob] == self._writes[blob] and not self.b.has_name(blob):
            return blob
        return self.b.unique_name(f"{blob}_v{self._written[blob]}")

    def _seed(self, position: int) -> int | None:
        for option in (self._net.op[position].device_option, self._net.device_option):
            if option.HasField("random_seed"):
                return (option.random_seed * 1009 + self._start + position) % 2**24  # ONNX keeps a seed as a float32
        return None


def _translate_subnet(b: Builder, ops: Sequence[Any], blobs: Mapping[str, Value], wanted: Sequence[str]) -> list[Value]:
    translator, marks = Translator(NetDef(op=ops), into=b), (b.node_name, b.makes_gradient)
    translator.blobs.update((blob, b.adopt(value)) for blob, value in blobs.items())
    translator.translate()
    b.node_name, b.makes_gradient = marks
    return translator.values(wanted)
