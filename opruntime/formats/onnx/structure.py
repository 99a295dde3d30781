"""What must be known of a model before building it: the order of its nodes, and whether all of them can be built."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import onnx

from opruntime import limits
from opruntime.errors import Error
from opruntime.formats.onnx import opsets, upgrades
from opruntime.ir import registry

FunctionKey: TypeAlias = tuple[str, str, str]

GRADIENT = (opsets.TRAINING, "Gradient")


def text(field: str | bytes) -> str:
    """A string field. Protobuf hands over bytes where a file holds invalid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def label(node: onnx.NodeProto) -> str:
    """How messages name a node that is not built yet."""
    if node.name or not node.output:
        return f"node {node.name!r} ({node.op_type})"
    return f"the {node.op_type} node of {node.output[0]!r}"


def function_key(node: onnx.NodeProto) -> FunctionKey:
    return opsets.domain_name(node.domain), node.op_type, node.overload


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def defined_names(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in (*graph.input, *graph.initializer)}
    names.update(tensor.values.name for tensor in graph.sparse_initializer)
    return names.union(*(node.output for node in graph.node))


def outer_names(graph: onnx.GraphProto) -> list[str]:
    """The names that a subgraph reads from the graphs around it."""
    local = defined_names(graph)
    read = [name for node in graph.node for name in names_read(node)] + [value.name for value in graph.output]
    return [name for name in dict.fromkeys(read) if name not in local]


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the outer names that its subgraphs or attributes refer to."""
    names = list(node.input)
    for graph in subgraphs(node):
        names += outer_names(graph)
    if (node.domain, node.op_type) == GRADIENT:
        names += [text(name) for attribute in node.attribute for name in (attribute.s, *attribute.strings)]
    return names


def names_used_only_as_fills(graph: onnx.GraphProto) -> set[str]:
    """The names that serve only as Pad's constant_value. As initializers they are settings, not weights."""
    pads = [node for node in graph.node if node.op_type == "Pad"]
    fills = {name for node in pads for name in node.input[2:3]}
    if fills:
        fills.difference_update(name for node in pads for name in node.input[:2])
        fills.difference_update(name for node in graph.node if node.op_type != "Pad" for name in names_read(node))
        fills.difference_update(info.name for info in graph.output)
    return fills


def sorted_nodes(listed: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes in an order that can run, which is the file's own if that can."""
    nodes = list(listed)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    order: dict[int, None] = {}
    waiting: dict[int, Iterator[str]] = {}  # a stack: each node waits for the one after it
    for root in range(len(nodes)):
        if root not in order:
            waiting[root] = iter(names_read(nodes[root]))
        while waiting:
            index, names = waiting.popitem()
            missing = next((name for name in names if name in producers and producers[name] not in order), None)
            if missing is None:
                order[index] = None
                continue
            waiting[index] = names
            if producers[missing] in waiting:
                raise Error(f"the graph has a cycle: {missing!r} depends on itself, through {label(nodes[index])}")
            waiting[producers[missing]] = iter(names_read(nodes[producers[missing]]))
    return [nodes[index] for index in order]


class Survey:
    """One walk over a model that refuses unknown operators, all at once, and function calls past the limits."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.functions: dict[FunctionKey, onnx.FunctionProto] = {}
        for function in model.functions:
            key = opsets.domain_name(function.domain), function.name, function.overload
            if self.functions.setdefault(key, function) != function:
                raise Error(f"the function {function.name!r} of domain {function.domain!r} is defined twice")
        self._operators: set[tuple[str, str]] = set()
        self._sizes: dict[FunctionKey, int | None] = {}  # None while the function's own body is being walked
        check_expansion(self._called_nodes(model.graph.node, 0))
        self._refuse_unsupported()

    def _called_nodes(self, nodes: Sequence[onnx.NodeProto], depth: int, in_function: bool = False) -> int:
        """How many nodes the function calls among these expand to."""
        check_depth(depth)
        count = len(nodes) if in_function else 0
        for node in nodes:
            if (key := function_key(node)) in self.functions:
                count += self._function_size(key, depth + 1)
            else:
                self._operators.add((text(key[0]), text(key[1])))
            count += sum(self._called_nodes(graph.node, depth + 1, in_function) for graph in subgraphs(node))
        return count

    def _function_size(self, key: FunctionKey, depth: int) -> int:
        if key not in self._sizes:
            self._sizes[key] = None
            self._sizes[key] = self._called_nodes(self.functions[key].node, depth, in_function=True)
        if (size := self._sizes[key]) is None:
            raise Error(f"the function {key[1]!r} calls itself, which ONNX does not allow")
        return size

    def _refuse_unsupported(self) -> None:
        missing = sorted(key for key in self._operators if not is_supported(*key))
        if not missing:
            return
        if any(domain == "com.microsoft.nchwc" for domain, _ in missing):
            raise Error(
                "the model was saved by ONNX Runtime at ORT_ENABLE_ALL, which reorders weights for one processor's "
                "vectors (com.microsoft.nchwc). Use the original model, or save it at ORT_ENABLE_EXTENDED"
            )
        listed = ", ".join(repr(f"{domain}.{name}" if domain else name) for domain, name in missing)
        message = f"the model uses operators that are not supported: {listed}."
        if any(domain not in opsets.NEWEST for domain, _ in missing):
            message += " To run an operator from a vendor's domain, register it with opruntime.custom_operator."
        raise Error(message)


def is_supported(domain: str, name: str) -> bool:
    if (domain, name) == GRADIENT or upgrades.is_translated(domain, name):
        return True
    # Our own domain also holds operators that only a plan may use. No exported file names it.
    return domain != registry.OWN_DOMAIN and registry.find(name, domain) is not None


def check_depth(depth: int) -> None:
    if depth > limits.nesting_depth:
        raise Error(
            f"subgraphs and function calls nest more than {limits.nesting_depth} deep (opruntime.limits.nesting_depth)"
        )


def check_expansion(count: int) -> None:
    if count > limits.expanded_nodes:
        raise Error(f"the model expands to more than {limits.expanded_nodes:,} nodes (opruntime.limits.expanded_nodes)")
