"""`custom_operator`: a user's Python function as an operator record. docs/custom-operators.md describes it."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Node, NoGradient, Parameter, Schema, TensorType, Value, dims, registry
from opruntime.ir.types import as_dtype
from opruntime.ops.common import shape_of, zeros_like
from opruntime.ops.sweep import Sweep

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_DOMAIN = "custom"
_KINDS = {bool: "int", int: "int", float: "float", str: "string", np.ndarray: "tensor"}
_TAKEN_KEYWORDS = ("outputs", "captures")  # the Builder gives them a meaning of its own

# With ONNX's, the names whose Builder method a custom operator cannot take. Programs may be using any other name
# already, so this never grows.
# fmt: off
_RESERVED = frozenset({
    "AddContainers", "Allreduce", "AveragePoolGradient", "CheckShape", "Cofactors", "ConvInputGradient",
    "ConvWeightGradient", "GatherGradient", "KeyedUniformLike", "LinearRecurrence", "MapToRow", "MaxPoolGradient",
    "PadGradient", "PadImage", "PadImageGradient", "ResizeGradient", "SliceGradient", "StopGradient", "SumToShape",
    "Unfold", "UnfoldBackward", "ZeroSequence",
})
# fmt: on


def custom_operator(
    name: str | None = None,
    *,
    domain: str = DEFAULT_DOMAIN,
    outputs: int = 1,
    shape: Callable[..., Any] | None = None,
    gradient: Callable[..., Any] | None = None,
    expansion: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Register a function of arrays. Its positional parameters are inputs, and its keyword-only ones attributes.

    `shape(*inputs)` gives each output as `(dtype, sizes)`, or as an input that it is like; the default is the first.
    `gradient(b, dy, *inputs)` builds each input's gradient. `expansion(b, *inputs)` builds the outputs from other
    operators, for export and in place of a missing gradient. Each also gets the attributes that it names.
    """
    if callable(name):  # used without parentheses
        return custom_operator()(name)

    def decorate(function: F) -> F:
        key = domain, name or getattr(function, "__name__", "")
        _check_name(*key)
        if not isinstance(outputs, int) or outputs < 1:
            raise Error(f"`outputs` is the number of outputs, not {outputs!r}")
        schema = _schema(function, outputs)
        custom = _Custom(function, outputs, shape, gradient, expansion)
        missing = NoGradient("it was registered with neither a gradient nor an expansion")
        registry.register_custom(
            key[1],
            schema,
            domain,
            takes_method=not _is_reserved(key[1]),
            infer=custom.infer,
            kernel=custom.run,
            gradient=custom.differentiate if gradient or expansion else missing,
            export=custom.expand if expansion else None,
        )
        return function

    return decorate


def _check_name(domain: str, name: str) -> None:
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_") or _is_method(name):
        raise Error(f'{name!r} cannot name an operator; give one as in custom_operator("Cube")')
    if not isinstance(domain, str) or domain in ("", registry.OWN_DOMAIN) or domain.startswith("ai.onnx"):
        raise Error(f'the domain {domain!r} is for built-in operators; choose another, such as "com.example"')
    # A vendor's operator may share a standard one's name, since a model tells them apart by domain.
    if domain == DEFAULT_DOMAIN and _is_reserved(name):
        raise Error(f"{name!r} is a built-in operator, which cannot be replaced; choose another name")


def _is_method(name: str) -> bool:
    """Two of the Builder's methods yield to a custom operator."""
    return hasattr(Builder, name) and name not in ("call", "grad")


def _is_reserved(name: str) -> bool:
    return name in _RESERVED or ((op := registry.built_in(name)) is not None and op.standard)


def _schema(function: Callable[..., Any], output_count: int) -> Schema:
    inputs, attributes = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and name not in _TAKEN_KEYWORDS:
            attributes[name] = _attribute(function, parameter)
        elif parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            raise Error(f"the parameter `{parameter}` cannot be an attribute; each needs a name of its own")
        elif parameter.kind is parameter.VAR_POSITIONAL:
            inputs.append(Parameter(name, arity="variadic"))
        elif parameter.default is parameter.empty or parameter.default is None:
            inputs.append(Parameter(name, arity="optional" if parameter.default is None else "one"))
        else:
            raise Error(f"an input's only default is None; to make `{parameter}` an attribute, put `*` before it")
    outputs = tuple(Parameter(f"output_{position}") for position in range(output_count))
    return Schema(inspect.getdoc(function) or "", tuple(inputs), outputs, attributes)


def _attribute(function: Callable[..., Any], parameter: inspect.Parameter) -> Attribute:
    """The kind follows from the annotation, or else from the default."""
    required, hint = parameter.default is parameter.empty, parameter.annotation
    default = None if required else parameter.default
    if isinstance(hint, str):
        hint = typing.get_type_hints(function)[parameter.name]
    if hint is parameter.empty:
        hint = list[type(default[0])] if isinstance(default, list | tuple) and default else type(default)  # type: ignore[misc]
    if type(None) in typing.get_args(hint):
        hint = next(option for option in typing.get_args(hint) if option is not type(None))
    is_list = typing.get_origin(hint) in (list, tuple, Sequence)
    kind = _KINDS.get(typing.get_args(hint)[0] if is_list else hint)
    if kind is None:
        raise Error(f"annotate the attribute {parameter.name} as int, float, str, np.ndarray or a list of one of them")
    return Attribute(kind + "s" * is_list, tuple(default) if isinstance(default, list) else default, required)


@dataclasses.dataclass(frozen=True, eq=False)
class _Custom:
    """The user's functions behind a record's, with all that they return checked."""

    function: Callable[..., Any]
    output_count: int
    shape: Callable[..., Any] | None
    gradient: Callable[..., Any] | None
    expansion: Callable[..., Any] | None

    def infer(self, /, *inputs: Value | None, **attributes: Any) -> list[TensorType]:
        if self.shape is None:
            if not inputs or inputs[0] is None:
                raise Error("it has no first input for its output to be like, so it needs a shape rule")
            return [inputs[0].tensor_type] * self.output_count
        result = _call("shape rule", self.shape, inputs, attributes)
        return [_as_type(entry) for entry in self._each_output("shape rule", result)]

    def run(self, /, *arrays: Any, **attributes: Any) -> tuple[np.ndarray, ...]:
        views = [None if array is None else _read_only(array) for array in arrays]
        b = Builder()
        expected = self.infer(*(None if view is None else b.constant(view) for view in views), **attributes)
        result = _call("function", self.function, views, attributes)
        results = []
        for position, (entry, type_) in enumerate(zip(self._each_output("function", result), expected)):
            if not isinstance(entry, np.ndarray | np.generic):
                raise Error(f"its function must return NumPy arrays, but output {position} is {type(entry).__name__}")
            _check_type(f"output {position}", TensorType(entry.dtype, entry.shape), type_, "its shape rule says")
            results.append(np.array(entry, type_.dtype))  # a copy, since the function may keep and reuse its own
        return tuple(results)

    def expand(self, b: Builder, /, *inputs: Value | None, **attributes: Any) -> tuple[Value, ...]:
        assert self.expansion is not None
        result = _call("expansion", self.expansion, [b, *inputs], attributes)
        values = tuple(map(b.adopt, self._each_output("expansion", result)))
        for position, (value, type_) in enumerate(zip(values, self.infer(*inputs, **attributes))):
            _check_type(f"output {position} of its expansion", value.tensor_type, type_, "its shape rule says")
        return values

    def differentiate(
        self, b: Builder, node: Node, dy: Any, wanted: Sequence[bool], sweep: Sweep
    ) -> list[Value | None]:
        incoming = registry.as_tuple(dy)
        if self.gradient is None:
            return sweep.through_stand_in(
                b, lambda *xs: self.expand(b, *xs, **node.attrs), node.inputs, incoming, wanted
            )
        outputs = node.output.builder.all_outputs(node) if self.output_count > 1 else node.outputs
        seeds = tuple(seed or zeros_like(b, y) for seed, y in zip(incoming, outputs))
        inputs = [x and b.adopt(x) for x in node.inputs]
        result = _call("gradient", self.gradient, [b, seeds if len(seeds) > 1 else seeds[0], *inputs], node.attrs)
        if result is None:
            raise Error("its gradient returned nothing")
        shares = result if isinstance(result, list | tuple) else [result]
        return [_checked_gradient(b, x, share) if want else None for x, share, want in zip(inputs, shares, wanted)]

    def _each_output(self, role: str, result: Any) -> Sequence[Any]:
        if self.output_count == 1:
            return [result]
        if not isinstance(result, list | tuple) or len(result) != self.output_count:
            raise Error(f"its {role} must return a tuple of {self.output_count}, one entry for each output")
        return result


def _call(role: str, function: Callable[..., Any], arguments: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        return function(
            *arguments, **{key: value for key, value in attributes.items() if takes_all or key in parameters}
        )
    except Exception as error:
        raise Error(f"its {role} raised {type(error).__name__}: {error}") from error


def _read_only(array: Any) -> np.ndarray:
    if not isinstance(array, np.ndarray | np.generic):
        raise Error("a custom operator takes only tensors")
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _as_type(entry: Any) -> TensorType:
    if isinstance(entry, Value):
        return entry.tensor_type
    if not isinstance(entry, list | tuple) or len(entry) != 2 or not isinstance(entry[1], list | tuple | None):
        raise Error(f"its shape rule must give an input or a pair (dtype, sizes) for each output, not {entry!r:.80}")
    return TensorType(as_dtype(entry[0]), entry[1])


def _check_type(what: str, found: TensorType, wanted: TensorType, source: str) -> None:
    fits = found.dtype == wanted.dtype
    if found.dims is not None and wanted.dims is not None:
        fits = fits and len(found.dims) == len(wanted.dims) and not any(map(dims.differ, found.dims, wanted.dims))
    if not fits:
        raise Error(f"{what} is {found}, but {source} {wanted}")


def _checked_gradient(b: Builder, x: Value | None, share: Any) -> Value | None:
    if x is None or share is None:
        return None
    share = b.adopt(share)
    _check_type(f"its gradient for {x.name!r}", share.tensor_type, x.tensor_type, "that input is")
    return share if x.has_rank and share.type == x.type else b.CheckShape(share, shape_of(b, x))
