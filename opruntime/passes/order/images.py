"""Which values of a graph are images, and in which order, found by following them from the operators that know."""

import collections
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from opruntime.errors import Error
from opruntime.ir import Graph, Metadata, Node, Value
from opruntime.ops.axes import Axes, Permutation, axes_of, between_orders, image_inputs
from opruntime.ops.windows.padding import image_pads

_RECORD = "opruntime.nhwc_images"


@dataclass(frozen=True)
class Layout:
    rank: int
    order: str
    batched: bool = True

    @property
    def channel_axis(self) -> int:
        return self.rank - 1 if self.order == "NHWC" else int(self.batched)

    def permutation_to(self, order: str) -> Permutation:
        axes = [axis for axis in range(self.rank) if axis != self.channel_axis]
        axes.insert(replace(self, order=order).channel_axis, self.channel_axis)
        return tuple(axes)

    def after(self, perm: Permutation) -> "Layout | None":
        """The layout of the transposed image, if it is in either order."""
        if self.batched and perm[0] != 0:
            return None
        options = (replace(self, order=order) for order in ("NCHW", "NHWC"))
        return next((option for option in options if perm[option.channel_axis] == self.channel_axis), None)


def _has_order(node: Node) -> bool:
    return "order" in node.attrs and not node.op.custom


def suggests_order(node: Node) -> bool:
    """Whether the node has an `order`, but like PadImage an axes mapping by which it may take either."""
    return _has_order(node) and node.op.axes is not None


def shared_axes(node: Node) -> Axes | None:
    """How the node passes a layout from its inputs to its outputs, if it does."""
    if node.op.axes is None and _has_order(node) and all(x.has_rank for x in (*node.operands, *node.outputs)):
        return between_orders(node)
    return axes_of(node)


def declared_layout(node: Node) -> Layout:
    """The layout that an operator with an `order` attribute reads."""
    rank = node.operands[0].rank
    is_padding = suggests_order(node)
    spatial_rank = len(node.attrs["pads"]) // 2 if is_padding else len(node.attrs.get("kernel_shape") or ())
    return Layout(rank, node.attrs["order"], batched=not spatial_rank or rank != spatial_rank + 1)


def fits_padding(node: Node, layout: Layout) -> bool:
    """Whether a PadImage leaves alone the channel axis of this layout, as it does that of its own."""
    own = declared_layout(node)
    pads = image_pads(own.rank, node.attrs["pads"], own.order)
    return layout.batched == own.batched and not any(pads[layout.channel_axis :: own.rank])


def transposition(node: Node) -> Permutation:
    rank = node.output.rank
    return tuple(axis % rank for axis in node.attrs["perm"] or reversed(range(rank)))


def find_images(graph: Graph) -> dict[Value, Layout]:
    """Evidence is taken from the strongest to the weakest, and the first that reaches a value settles it."""
    certain, likely = list(_certain(graph)), list(_likely(graph))
    recorded = _recorded(graph)
    links, excluded = _links(graph), _weights_and_their_gradients(graph)
    images: dict[Value, Layout] = {}

    def spread(seeds: Iterable[tuple[Value, Layout | None]]) -> None:
        pending = collections.deque(seeds)
        while pending:
            value, layout = pending.popleft()
            if layout and 3 <= layout.rank <= 5 and value not in images and value not in excluded:
                images[value] = layout
                pending.extend((other, layout.after(perm) if perm else layout) for other, perm in links[value])

    spread(certain)
    spread(recorded)
    spread(likely)
    spread([(seed, images.get(output)) for seed, output in _gradient_seeds(graph)])
    if not certain and not likely:
        edges = [value for value in (*graph.inputs, *graph.outputs) if value.has_rank and value.rank == 4]
        spread((value, Layout(4, "NHWC" if recorded else "NCHW")) for value in edges)
    return images


def _certain(graph: Graph) -> Iterator[tuple[Value, Layout]]:
    for node in graph.nodes:
        if _has_order(node):
            if not node.operands[0].has_rank and not all(value.has_rank for value in _fed_tensors(graph)):
                raise node.error("to_order needs to know its input's rank; declare the shapes of the graph's inputs")
            if node.operands[0].has_rank and not suggests_order(node):
                axes = shared_axes(node)
                outputs = [node.outputs[position] for position in axes.outputs] if axes else []
                values = [*(node.inputs[position] for position in image_inputs(node)), *outputs]
                yield from ((value, declared_layout(node)) for value in values if value and value.has_rank)
        elif node.op.images is not None:
            values = [*map(node.input, node.op.images), node.output]
            yield from ((value, Layout(value.rank, "NCHW")) for value in values if value and value.has_rank)


def _fed_tensors(graph: Graph) -> list[Value]:
    return [value for value in graph.inputs if value.type.onnx_name.startswith("tensor")]


def _likely(graph: Graph) -> Iterator[tuple[Value, Layout]]:
    """A Pad or a Resize shows the order only by the axes that it leaves alone."""
    for node in graph.nodes:
        if not (node.operands and node.operands[0].has_rank and node.output.has_rank):
            continue
        x, y = node.operands[0], node.output
        if suggests_order(node):
            yield x, declared_layout(node)
        elif x.rank >= 3 and (axes := axes_of(node)) and axes.resamples:
            keeps_second, keeps_last = x.dims[1] == y.dims[1], x.dims[-1] == y.dims[-1]
            if keeps_second != keeps_last:
                yield x, Layout(x.rank, "NCHW" if keeps_second else "NHWC")


def _links(graph: Graph) -> dict[Value, list[tuple[Value, Permutation | None]]]:
    """For each value, those that share its layout, or have it under a permutation."""
    links: dict[Value, list[tuple[Value, Permutation | None]]] = collections.defaultdict(list)

    def join(values: Iterable[Value | None], rank: int) -> None:
        members = [x for x in values if x and x.has_rank and x.rank == rank and not x.is_constant]
        for other in members[1:]:
            links[members[0]].append((other, None))
            links[other].append((members[0], None))

    for node in graph.nodes:
        if node.op.name == "Transpose" and node.output.has_rank and node.operands[0].has_rank:
            perm = transposition(node)
            links[node.operands[0]].append((node.output, perm))
            links[node.output].append((node.operands[0], tuple(map(perm.index, range(len(perm))))))
        elif axes := shared_axes(node):
            join([*(node.outputs[i] for i in axes.outputs), *map(node.input, axes.inputs)], axes.rank)
    for value, gradient in _gradients(graph):
        join([value, gradient], value.rank)
    return links


def _gradients(graph: Graph) -> Iterator[tuple[Value, Value]]:
    """Each value whose gradient is an output, with that output. The two must stay in one order."""
    for output in graph.outputs:
        value = graph.values.get(output.name.removesuffix("_grad"), output)
        if value is not output and value.has_rank:
            yield value, output


def _weights_and_their_gradients(graph: Graph) -> set[Value]:
    weights = {*graph.constants, *(value for value in graph.inputs if value.name in graph.defaults)}
    return weights | {gradient for value, gradient in _gradients(graph) if value in weights}


def _gradient_seeds(graph: Graph) -> Iterator[tuple[Value, Value]]:
    """Each input that only the backward pass reads, with the outputs whose shape it has."""
    forward = {value for node in graph.nodes if not node.is_gradient for value in node.operands}
    checked = {node.operands[0]: node.output for node in graph.nodes if node.op.name == "CheckShape"}
    if any(node.is_gradient for node in graph.nodes):
        for seed in graph.inputs:
            if seed not in forward and seed.has_rank:
                shape = checked.get(seed, seed).tensor_type.dims
                yield from ((seed, y) for y in graph.outputs if y.has_rank and y.dims == shape)


def _recorded(graph: Graph) -> list[tuple[Value, Layout]]:
    """The inputs and outputs that an earlier conversion put in NHWC, where no operator may be left to show it."""
    text = graph.metadata.fields.get("metadata_props", {}).get(_RECORD, "{}")
    try:
        batched = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(f"the model's metadata entry {_RECORD} is damaged: {error}") from error
    edges = [value for value in (*graph.inputs, *graph.outputs) if value.name in batched and value.has_rank]
    return [(value, Layout(value.rank, "NHWC", bool(batched[value.name]))) for value in edges]


def record(metadata: Metadata, edges: dict[Value, Layout], order: str) -> Metadata:
    """The metadata of a graph whose image inputs and outputs are these, and now in `order`."""
    properties = {key: text for key, text in metadata.fields.get("metadata_props", {}).items() if key != _RECORD}
    if order == "NHWC":
        properties[_RECORD] = json.dumps({value.name: layout.batched for value, layout in edges.items()})
    fields = {key: field for key, field in {**metadata.fields, "metadata_props": properties}.items() if field}
    return replace(metadata, fields=fields)
