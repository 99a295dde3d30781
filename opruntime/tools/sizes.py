"""Settling the sizes that a model's inputs leave open: as the user says, or else by a guess that real models accept."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from opruntime.errors import Error, did_you_mean
from opruntime.ir import Dim, Graph, TensorType, Value, dims, types
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.rewriting import rewrite
from opruntime.ir.shapes import same_shape
from opruntime.tools.tensor_files import required_inputs

Shapes: TypeAlias = Mapping[str, tuple[Dim, ...]]

_TOKENS, _FRAMES, _IMAGE_SIDE, _VOLUME_SIDE, _AUDIO_SAMPLES = 16, 128, 224, 32, 16000


def given_shapes(graph: Graph, named_sizes: Mapping[str, int]) -> Shapes:
    """The inputs' shapes with the named sizes filled in. Inputs of unknown rank are left out."""
    declared = {value.name: types.innermost(value.type).dims for value in required_inputs(graph)}
    known = list(
        dict.fromkeys(n for shape in declared.values() for n in map(dims.public, shape or ()) if type(n) is str)
    )
    for name in named_sizes:
        if name not in known:
            listed = f" Its named sizes are {known}." if known else " It has no named sizes."
            raise Error(f"no input of the model has a size named {name!r}.{did_you_mean(name, known) or listed}")
    return {
        name: tuple(size if isinstance(size, int) else named_sizes.get(str(size), size) for size in shape)
        for name, shape in declared.items()
        if shape is not None
    }


def guessed_shapes(graph: Graph, named_sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Like `given_shapes`, with a guess for every size that is still open."""
    implied, guesses = _implied_by_weights(graph), dict[Dim, int]()
    shapes = {name: tuple(implied.get(n, n) for n in shape) for name, shape in given_shapes(graph, named_sizes).items()}
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            if not isinstance(size, int) and size not in guesses:
                guesses[size] = _guess(graph.value(name), shape, axis)
    # A decoder's mask covers the cached tokens and the new ones.
    chosen = {**{str(size): guess for size, guess in guesses.items()}, **named_sizes}
    past = next((size for name, size in chosen.items() if "past" in name and "+" not in name), 0)
    for size in guesses:
        if re.search(r"total|past.*\+", str(size)):
            guesses[size] = past + chosen.get("sequence_length", _TOKENS)
    return {name: tuple(n if isinstance(n, int) else guesses[n] for n in shape) for name, shape in shapes.items()}


def _implied_by_weights(graph: Graph) -> dict[Dim, int]:
    """The open sizes that a layer's shape rule ties to its weights', such as a convolution's channels."""
    assumed = Assumptions()
    with assumed.active():
        for node in graph.nodes:
            if node.op.weights and node.op.infer is not None and all(x.has_rank for x in node.operands):
                node.op.infer(*node.inputs, **node.attrs)
    implied: dict[Dim, int] = {}
    for guard in assumed.guards:
        needed = abs(guard.size.terms.get((), 0))
        for size in (needed + guard.size, needed - guard.size):
            if guard.exact and dims.as_symbol(size) is not None:
                implied.setdefault(size, needed)
    return implied


def _guess(value: Value, shape: Sequence[Dim], axis: int) -> int:
    size_name = str(shape[axis]).lower()
    if "past" in size_name:
        return 0
    if "batch" in size_name or (axis == 0 and not re.search("seq|len|time|height", size_name)):
        return 1
    if len(shape) >= 4:
        if "channel" in size_name or (axis == 1 and size_name == "?" and not isinstance(shape[-1], int)):
            return 3
        return _IMAGE_SIDE if len(shape) == 4 else _VOLUME_SIDE
    if not types.is_float(types.innermost(value.type).dtype):
        return _TOKENS
    return _AUDIO_SAMPLES if re.search("sample|audio|wav|input_values", f"{size_name} {value.name}") else _FRAMES


def with_shapes(graph: Graph, shapes: Shapes) -> Graph:
    """The graph with everything inferred again from these shapes of its inputs."""
    retyped = {
        value: TensorType(value.dtype, shapes[value.name])
        for value in graph.inputs
        if isinstance(value.type, TensorType) and shapes.get(value.name, value.type.dims) != value.type.dims
    }
    return rewrite(graph, inputs=retyped, prune=False) if retyped else graph


def narrowed(graph: Graph, given: Mapping[str, Sequence[int | str]]) -> Graph:
    """Like `with_shapes`, for a user's shapes, which must fit the declared ones."""
    inputs = {value.name: value for value in required_inputs(graph)}
    fitted = {}
    for name, listed in given.items():
        if name not in inputs:
            raise Error(f"the model has no input named {name!r}; its inputs are {list(inputs)}")
        shape = tuple(dims.named(size) if isinstance(size, str) else size for size in listed)
        declared = inputs[name].tensor_type.dims
        fitted[name] = same_shape(shape, shape if declared is None else declared, f"the shapes of input {name!r}")
    return with_shapes(graph, fitted)


def inferred_shapes(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shape of each value, by name, where the feeds' shapes settle it."""
    with contextlib.suppress(Error):  # if they do not fit, a run says why
        graph = with_shapes(graph, {name: data.shape for name, data in feeds.items() if hasattr(data, "shape")})
    shapes: dict[str, Any] = {name: value.dims for name, value in graph.values.items() if value.has_rank}
    return {name: shape for name, shape in shapes.items() if all(isinstance(size, int) for size in shape)}
