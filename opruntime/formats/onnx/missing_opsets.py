"""The opset in which to read a node whose domain the model does not import."""

from collections.abc import Sequence

import onnx

from opruntime.errors import Error
from opruntime.formats.onnx import opsets
from opruntime.ir import Value

_OLDEST = {"": 7}  # a model that leaves out a domain is taken to be no older than ONNX Runtime
# For each operator, the opset in which a node of the same form came to mean something else.
_CHANGED_MEANING = {
    "OneHot": 11,
    "Softmax": 13,
    "LogSoftmax": 13,
    "Hardmax": 13,
    "RoiAlign": 16,
    "DFT": 20,
    "GroupNormalization": 21,
    "HammingWindow": 29,
}


def implied_opset(node: onnx.NodeProto, inputs: Sequence[Value | None]) -> int:
    """The newest one that has the node's form, unless an older one would read it otherwise."""
    domain, names = opsets.domain_name(node.domain), {attribute.name for attribute in node.attribute}

    def fits(opset: int) -> bool:
        version = opsets.version(domain, node.op_type, opset)
        if version is None or version.deprecated or not names <= version.attribute_types.keys():
            return False
        try:
            version.check_presence(inputs, dict.fromkeys(names))
        except Error:
            return False
        return True

    fitting = list(filter(fits, range(_OLDEST.get(domain, 1), opsets.NEWEST[domain] + 1))) or [opsets.NEWEST[domain]]
    changed = _CHANGED_MEANING.get(node.op_type, 0)
    if fitting[0] < changed <= fitting[-1] and not _reads_alike(node, inputs):
        raise Error(
            f"the model imports no opset for the domain {domain or 'ai.onnx'!r}, "
            f"and {node.op_type} changed its meaning in opset {changed}"
        )
    return fitting[-1]


def _reads_alike(node: onnx.NodeProto, inputs: Sequence[Value | None]) -> bool:
    """Whether the node names the axis on which the old and the new meaning agree."""
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), None)
    if node.op_type not in ("Softmax", "LogSoftmax", "Hardmax"):
        return node.op_type == "DFT" and axis is not None
    x = inputs[0]
    return axis == -1 or (x is not None and x.has_rank and x.rank - 1 == (1 if axis is None else axis))
