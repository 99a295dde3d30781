"""Appending parameter updates to a model that has its gradient operators, as `caffe2.python.optimizer` does."""

import collections
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from opruntime.caffe2 import brew, core
from opruntime.caffe2._errors import NetError, NetValueError
from opruntime.caffe2.core import BlobReference
from opruntime.caffe2.model_helper import ModelHelper
from opruntime.caffe2.modeling.parameter_info import ParameterInfo

__all__ = [
    "AdagradOptimizer",
    "AdamOptimizer",
    "SgdOptimizer",
    "add_weight_decay",
    "build_adagrad",
    "build_adam",
    "build_sgd",
]

_ITERATION = BlobReference("optimizer_iteration")
_SCHEDULE = {"stepsize", "gamma", "power", "max_iter"}
_made: collections.Counter[str] = collections.Counter()


class AuxOptimizerParams(NamedTuple):
    """An optimizer's state: the blobs that belong to one parameter each, and those that all share."""

    local: list[BlobReference]
    shared: list[BlobReference]


class _Optimizer:
    """Calling it appends the update of one parameter. Other keywords are LearningRate's."""

    def __init__(self, signed_rate: float, policy: str, keywords: dict[str, Any]) -> None:
        kind = type(self).__name__
        if keywords.pop("weight_decay", None):
            warnings.warn(f"as in Caffe2, {kind} ignores weight_decay; call add_weight_decay first", stacklevel=4)
        if others := [key for key, value in keywords.items() if value and key not in (*_SCHEDULE, "engine")]:
            raise NetValueError(f"{kind} has no option {others[0]!r} in opruntime")
        self._stem = f"{kind}_{_made[kind]}"
        _made[kind] += 1
        self._schedule = {"base_lr": float(signed_rate), "policy": policy, **keywords}
        self._state = AuxOptimizerParams([], [_ITERATION])
        self._rate_factor: BlobReference | None = None

    def __call__(self, net: core.Net, param_init_net: core.Net, param: Any, grad: str | None = None) -> None:
        info = param if grad is None else ParameterInfo(BlobReference(param), grad=BlobReference(grad))
        if not param_init_net.BlobIsDefined(_ITERATION):
            param_init_net.ConstantFill([], _ITERATION, shape=[1], value=0, dtype=core.DataType.INT64)
            net.Iter(_ITERATION, _ITERATION)
        rate = BlobReference(f"{self._stem}_lr_cpu")
        if not net.BlobIsDefined(rate):
            net.LearningRate(_ITERATION, rate, **self._schedule)
        if self._rate_factor is not None:
            scaled = BlobReference(f"{self._stem}_scaled_lr_cpu")
            rate = scaled if net.BlobIsDefined(scaled) else net.Mul([rate, self._rate_factor], scaled)
        self._update(net, param_init_net, info, rate)

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        return self._state

    def _zeros(self, init_net: core.Net, info: ParameterInfo, suffix: str) -> BlobReference:
        self._state.local.append(init_net.ConstantFill([info.blob], info.blob + suffix, value=0.0))
        return self._state.local[-1]

    def _update(self, net: core.Net, init_net: core.Net, info: ParameterInfo, rate: BlobReference) -> None:
        raise NotImplementedError


class SgdOptimizer(_Optimizer):
    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        **kwargs: Any,
    ) -> None:
        # MomentumSGDUpdate subtracts its step, and the other updates add theirs.
        super().__init__(base_learning_rate if momentum else -base_learning_rate, policy, kwargs)
        self.momentum, self.nesterov = momentum, nesterov

    def _update(self, net: core.Net, init_net: core.Net, info: ParameterInfo, rate: BlobReference) -> None:
        if self.momentum:
            velocity = self._zeros(init_net, info, "_momentum")
            inputs, outputs = [info.grad, velocity, rate, info.blob], [info.grad, velocity, info.blob]
            net.MomentumSGDUpdate(inputs, outputs, momentum=self.momentum, nesterov=self.nesterov)
            return
        if not init_net.BlobIsDefined(one := BlobReference("ONE_0_0")):
            self._state.shared.append(init_net.ConstantFill([], one, shape=[1], value=1.0))
        net.WeightedSum([info.blob, one, info.grad, rate], info.blob)


class AdamOptimizer(_Optimizer):
    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(-alpha, policy, kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon

    def _update(self, net: core.Net, init_net: core.Net, info: ParameterInfo, rate: BlobReference) -> None:
        state = [info.blob, *(self._zeros(init_net, info, f"_{nth}_moment") for nth in ("first", "second"))]
        net.Adam([*state, info.grad, rate, _ITERATION], state, beta1=self.beta1, beta2=self.beta2, epsilon=self.epsilon)


class AdagradOptimizer(_Optimizer):
    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1,
        weight_decay: float = 0.0,
        policy: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(-alpha, policy, kwargs)
        self.epsilon, self.decay, self.weight_decay = epsilon, float(decay), float(weight_decay)

    def _update(self, net: core.Net, init_net: core.Net, info: ParameterInfo, rate: BlobReference) -> None:
        state = [info.blob, self._zeros(init_net, info, "_squared_sum")]
        is_vector = info.shape is not None and len(info.shape) == 1  # a bias or a scale, which does not decay
        weight_decay = self.weight_decay if self.weight_decay and not is_vector else None
        net.Adagrad([*state, info.grad, rate], state, epsilon=self.epsilon, decay=self.decay, weight_decay=weight_decay)


_O = TypeVar("_O", bound=_Optimizer)


def _build(model: ModelHelper, optimizer: _O, max_gradient_norm: float | None) -> _O:
    infos = model.GetOptimizationParamInfo(model.GetParams())
    if not infos:
        raise NetError(f"no parameter of {model.name!r} has a gradient; make them with brew or create_param")
    if max_gradient_norm is not None:
        optimizer._rate_factor = _clipping_factor(model, infos, max_gradient_norm)
    for info in infos:
        optimizer(model.net, model.param_init_net, info)
    return optimizer


def _clipping_factor(model: ModelHelper, infos: Sequence[ParameterInfo], limit: float) -> BlobReference:
    """Caffe2 clips by scaling the learning rate, and leaves the gradients as they are."""
    with core.NameScope("norm_clipped_grad_update"):
        squares = [model.net.SumSqrElements(info.grad, f"grad_{i}_squared_sum") for i, info in enumerate(infos)]
        norm = model.net.Sum(squares, "grad_squared_full_sum").Sqrt([], "global_norm")
        bound = model.param_init_net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
        return model.net.Div([bound, model.net.Max([norm, bound], "max_norm")], "norm_ratio")


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add this multiple of each weight to its gradient. Call it before building an optimizer."""
    brew.add_weight_decay(model, weight_decay)


def build_sgd(
    model: ModelHelper, base_learning_rate: float, max_gradient_norm: float | None = None, **kwargs: Any
) -> SgdOptimizer:
    return _build(model, SgdOptimizer(base_learning_rate, **kwargs), max_gradient_norm)


def build_adam(
    model: ModelHelper, base_learning_rate: float, max_gradient_norm: float | None = None, **kwargs: Any
) -> AdamOptimizer:
    return _build(model, AdamOptimizer(base_learning_rate, **kwargs), max_gradient_norm)


def build_adagrad(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: None = None,
    max_gradient_norm: float | None = None,
    **kwargs: Any,
) -> AdagradOptimizer:
    return _build(model, AdagradOptimizer(base_learning_rate, **kwargs), max_gradient_norm)
