"""Layers that make their own parameters, as `caffe2.python.brew` has them. Each takes a ModelHelper first.

A keyword comes from the call, else from an enclosing `arg_scope`, else from the model's `arg_scope`.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opruntime.caffe2 import _control, core
from opruntime.caffe2._errors import NetError, NetValueError
from opruntime.caffe2.core import BlobReference
from opruntime.caffe2.model_helper import ModelHelper
from opruntime.caffe2.modeling.initializers import ExternalInitializer, Initializer
from opruntime.caffe2.modeling.parameter_info import ParameterTags

_Fill = tuple[str, Mapping[str, Any]]
"""A filler's type and arguments."""

_XAVIER, _ZEROS = ("XavierFill", dict[str, Any]()), ("ConstantFill", dict[str, Any]())
_FOR_GPUS = {"use_cudnn", "cudnn_exhaustive_search", "ws_nbytes_limit", "enable_tensor_core", "float16_compute"}
_scopes = contextvars.ContextVar[Mapping[str, Mapping[str, Any]] | None]("arg_scopes", default=None)
_helpers: set[str] = set()


@contextlib.contextmanager
def arg_scope(single_helper_or_list: Any, **kwargs: Any) -> Iterator[Mapping[str, Mapping[str, Any]]]:
    """Inside it, these helpers get these keywords. What it yields can be given to it again, to reuse the scope."""
    if isinstance(single_helper_or_list, Mapping):
        scope = single_helper_or_list
    else:
        helpers = [single_helper_or_list] if callable(single_helper_or_list) else single_helper_or_list
        outer = _scopes.get() or {}
        scope = {**outer, **{helper.__name__: {**outer.get(helper.__name__, {}), **kwargs} for helper in helpers}}
    token = _scopes.set(scope)
    try:
        yield scope
    finally:
        _scopes.reset(token)


def _helper(build: Callable[..., Any], drops: set[str] = _FOR_GPUS) -> Callable[..., Any]:
    parameters = inspect.signature(build).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    @functools.wraps(build)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        if not isinstance(model, ModelHelper):
            raise NetError(f"brew.{build.__name__} takes a ModelHelper first, not {type(model).__name__}")
        defaults = {key: value for key, value in model.arg_scope.items() if takes_any or key in parameters}
        defaults.update((_scopes.get() or {}).get(build.__name__, {}))
        given = list(parameters)[: len(args)]
        merged = {**{key: value for key, value in defaults.items() if key not in given}, **kwargs}
        return build(*args, **{key: value for key, value in merged.items() if key not in drops})

    _helpers.add(build.__name__)
    return scoped


def Register(helper: Callable[..., Any]) -> None:
    """Make a function of a model one of `brew`'s, with arg scopes."""
    if helper.__name__ in globals():
        raise NetError(f"brew already has {helper.__name__!r}; give the helper another name")
    globals()[helper.__name__] = _helper(helper, drops=set())


def has_helper(helper_or_helper_name: Any) -> bool:
    return getattr(helper_or_helper_name, "__name__", helper_or_helper_name) in _helpers


def _parameter(model: ModelHelper, name: str, shape: Sequence[int], fill: _Fill, tag: Any, kind: Any = None) -> Any:
    initializer = (kind or Initializer)(fill[0], **fill[1]) if model.init_params else ExternalInitializer()
    return model.create_param(name, list(shape), initializer, tag)


def _constant(value: float) -> _Fill:
    return "ConstantFill", {"value": float(value)}


def _output(model: ModelHelper, blob_out: str | None, type_: str) -> str:
    return blob_out or BlobReference(model.net.NextName(type_))


def _hidden(blob_out: str, suffix: str) -> str:
    """The name of an output that serves only the gradient."""
    name = f"_{blob_out}_{suffix}"
    return BlobReference(name) if isinstance(blob_out, BlobReference) else name


# Layers with weights


@_helper
def fc(
    model: ModelHelper,
    blob_in: str,
    blob_out: str,
    dim_in: int,
    dim_out: int,
    weight_init: _Fill | None = None,
    bias_init: _Fill | None = None,
    WeightInitializer: Any = None,
    BiasInitializer: Any = None,
    **kwargs: Any,
) -> BlobReference:
    out, tags = _output(model, blob_out, "FC"), ParameterTags
    w = _parameter(model, out + "_w", [dim_out, dim_in], weight_init or _XAVIER, tags.WEIGHT, WeightInitializer)
    bias = _parameter(model, out + "_b", [dim_out], bias_init or _ZEROS, tags.BIAS, BiasInitializer)
    return model.net.FC([blob_in, w, bias], out, **kwargs)


def _convolution(
    type_: str,
    model: ModelHelper,
    blob_in: str,
    blob_out: str,
    dim_in: int,
    dim_out: int,
    kernel: int | Sequence[int],
    weight_init: _Fill | None = None,
    bias_init: _Fill | None = None,
    WeightInitializer: Any = None,
    BiasInitializer: Any = None,
    group: int = 1,
    order: str = "NCHW",
    no_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    out, tags = _output(model, blob_out, type_), ParameterTags
    if group < 1 or dim_in % group or dim_out % group:
        raise NetValueError(f"group must divide both dim_in, {dim_in}, and dim_out, {dim_out}, but is {group}")
    sizes = list(kernel) if isinstance(kernel, Sequence) else [kernel] * 2
    window = {"kernels": sizes} if isinstance(kernel, Sequence) else {"kernel": kernel}
    first, second = (dim_out, dim_in // group) if type_ == "Conv" else (dim_in, dim_out // group)
    shape = [first, *sizes, second] if order == "NHWC" else [first, second, *sizes]
    inputs = [blob_in, _parameter(model, out + "_w", shape, weight_init or _XAVIER, tags.WEIGHT, WeightInitializer)]
    if not no_bias:
        inputs.append(_parameter(model, out + "_b", [dim_out], bias_init or _ZEROS, tags.BIAS, BiasInitializer))
    return getattr(model.net, type_)(inputs, out, order=order, group=group if group > 1 else None, **window, **kwargs)


def _named(name: str, build: Callable[..., Any], *leading: Any) -> Callable[..., Any]:
    bound: Any = functools.partial(build, *leading)
    bound.__name__ = name
    return _helper(bound)


conv, group_conv = (_named(name, _convolution, "Conv") for name in ("conv", "group_conv"))
conv_transpose = _named("conv_transpose", _convolution, "ConvTranspose")


@_helper
def conv_nd(
    model: ModelHelper, blob_in: str, blob_out: str, dim_in: int, dim_out: int, kernel: Any, *args: Any, **kwargs: Any
) -> BlobReference:
    sizes = kernel if isinstance(kernel, Sequence) else [kernel]
    return _convolution("Conv", model, blob_in, blob_out, dim_in, dim_out, sizes, *args, **kwargs)


@_helper
def prelu(
    model: ModelHelper, blob_in: str, blob_out: str, num_channels: int = 1, slope_init: Any = None, **kwargs: Any
) -> BlobReference:
    slope = _parameter(model, blob_out + "_slope", [num_channels], slope_init or _constant(0.25), None)
    return model.net.PRelu([blob_in, slope], blob_out, **kwargs)


# Normalisations


def _scale_and_bias(
    model: ModelHelper, names: Sequence[str], shape: Sequence[int], scale: float = 1, bias: float = 0
) -> list[BlobReference]:
    fills = zip(names, (scale, bias), (ParameterTags.WEIGHT, ParameterTags.BIAS))
    return [_parameter(model, name, shape, _constant(value), tag) for name, value, tag in fills]


@_helper
def spatial_bn(
    model: ModelHelper,
    blob_in: str,
    blob_out: str,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    **kwargs: Any,
) -> BlobReference:
    out = _output(model, blob_out, "SpatialBN")
    learnt = _scale_and_bias(model, [out + "_s", out + "_b"], [dim_in], init_scale, init_bias)
    running = [
        _parameter(model, out + suffix, [dim_in], _constant(value), ParameterTags.COMPUTED_PARAM)
        for suffix, value in (("_rm", 0), ("_riv", 1))
    ]
    if kwargs.setdefault("is_test", False):
        return model.net.SpatialBN([blob_in, *learnt, *running], out, **kwargs)
    return model.net.SpatialBN([blob_in, *learnt, *running], [out, *running, out + "_sm", out + "_siv"], **kwargs)[0]


@_helper
def instance_norm(model: ModelHelper, blob_in: str, blob_out: str, dim_in: int, **kwargs: Any) -> BlobReference:
    out = _output(model, blob_out, "InstanceNorm")
    learnt = _scale_and_bias(model, [out + "_s", out + "_b"], [dim_in])
    return model.net.InstanceNorm([blob_in, *learnt], [out, out + "_sm", out + "_siv"], **kwargs)[0]


@_helper
def layer_norm(
    model: ModelHelper,
    blob_in: str,
    blob_out: str,
    dim_in: int | Sequence[int],
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> tuple[BlobReference, ...]:
    """The result, the means and the standard deviations."""
    shape = dim_in if isinstance(dim_in, Sequence) else [dim_in]
    learnt = _scale_and_bias(model, [blob_out + "_scale", blob_out + "_bias"], shape, initial_scale, initial_bias)
    outputs = [blob_out, blob_out + "_mean", blob_out + "_std"]
    return model.net.LayerNorm([blob_in, *learnt], outputs, axis=axis, epsilon=epsilon, elementwise_affine=True)


# Layers that are one operator


def _operator(type_: str, model: ModelHelper, blob_in: Any, blob_out: str | None = None, **kwargs: Any) -> Any:
    return getattr(model.net, type_)(blob_in, blob_out, **kwargs)


relu = _named("relu", _operator, "Relu")
tanh = _named("tanh", _operator, "Tanh")
softmax = _named("softmax", _operator, "Softmax")
max_pool = _named("max_pool", _operator, "MaxPool")
average_pool = _named("average_pool", _operator, "AveragePool")
transpose = _named("transpose", _operator, "Transpose")
sum = _named("sum", _operator, "Sum")
sub = _named("sub", _operator, "Sub")
mat_mul = _named("mat_mul", _operator, "MatMul")
batch_mat_mul = _named("batch_mat_mul", _operator, "BatchMatMul")
accuracy = _named("accuracy", _operator, "Accuracy")
image_input = _named("image_input", _operator, "ImageInput")


@_helper
def lrn(model: ModelHelper, blob_in: str, blob_out: str, **kwargs: Any) -> BlobReference:
    return model.net.LRN(blob_in, [blob_out, _hidden(blob_out, "scale")], **kwargs)[0]


@_helper
def dropout(model: ModelHelper, blob_in: str, blob_out: str, **kwargs: Any) -> BlobReference:
    if "is_test" not in kwargs:
        raise NetValueError("brew.dropout needs is_test, given to it or in an arg scope")
    return model.net.Dropout(blob_in, [blob_out, _hidden(blob_out, "mask")], **kwargs)[0]


def _concat(model: ModelHelper, blobs_in: Sequence[str], blob_out: str, **kwargs: Any) -> BlobReference:
    if kwargs.get("axis") is not None:
        kwargs.pop("order", None)
    return model.net.Concat(blobs_in, [blob_out, _hidden(blob_out, "concat_dims")], **kwargs)[0]


concat, depth_concat = (_named(name, _concat) for name in ("concat", "depth_concat"))


# Control flow


@_helper
def cond(
    model: ModelHelper,
    cond_blob: str,
    external_blobs: Sequence[str],
    then_model: ModelHelper,
    else_model: ModelHelper | None = None,
) -> None:
    condition, *external = map(core.ScopedBlobReference, [cond_blob, *external_blobs])
    _control.add_if(model.net, condition, external, then_model.Proto(), else_model and else_model.Proto())


@_helper
def loop(
    model: ModelHelper,
    cond_blob: str,
    external_blobs: Sequence[str],
    loop_model: ModelHelper,
    cond_model: ModelHelper | None = None,
) -> None:
    condition, *external = map(core.ScopedBlobReference, [cond_blob, *external_blobs])
    _control.add_while(model.net, condition, external, loop_model.Proto(), cond_model and cond_model.Proto())


# Training


@_helper
def iter(model: ModelHelper, blob_out: str, **kwargs: Any) -> BlobReference:
    model.param_init_net.ConstantFill([], blob_out, shape=[1], value=0, dtype=core.DataType.INT64)
    return model.net.Iter(blob_out, blob_out)


@_helper
def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add this multiple of each weight to its gradient. Biases are left alone."""
    one = model.param_init_net.ConstantFill([], "ONE", shape=[1], value=1.0)
    factor = model.param_init_net.ConstantFill(
        [], model.param_init_net.NextName("wd"), shape=[1], value=float(weight_decay)
    )
    for info in model.GetOptimizationParamInfo(blob for blob in model.GetParams() if blob in model.weights):
        model.net.WeightedSum([info.grad, one, info.blob, factor], info.grad)


@_helper
def db_input(model: ModelHelper, blobs_out: Sequence[str], batch_size: int, db: str, db_type: str) -> Any:
    return model.net.TensorProtosDBInput([], blobs_out, batch_size=batch_size, db=db, db_type=db_type)
