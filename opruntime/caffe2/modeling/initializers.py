"""Where a parameter's first value comes from."""

from collections.abc import Sequence
from typing import Any

from opruntime.caffe2 import core
from opruntime.caffe2.modeling.parameter_info import ParameterInfo

__all__ = ["ExternalInitializer", "Initializer"]


class Initializer:
    """A filler and its arguments, as in `Initializer("GaussianFill", std=0.1)`."""

    def __init__(self, operator_name: str = "ConstantFill", **kwargs: Any) -> None:
        self.operator_name, self.operator_kwargs = operator_name, kwargs

    def create_param(self, param_name: str, init_net: core.Net, shape: Sequence[int]) -> ParameterInfo:
        fill = getattr(init_net, self.operator_name)
        return ParameterInfo(fill([], param_name, shape=shape, **self.operator_kwargs), shape)


class ExternalInitializer:
    """For a parameter that something else puts into the workspace."""

    def create_param(self, param_name: str, init_net: core.Net, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(core.ScopedBlobReference(param_name, init_net), shape)
