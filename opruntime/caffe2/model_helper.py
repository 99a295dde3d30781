"""A net, the net that initialises it, and its parameters, as `caffe2.python.model_helper` keeps them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opruntime.caffe2 import core
from opruntime.caffe2._errors import NetError
from opruntime.caffe2.core import BlobReference
from opruntime.caffe2.modeling.parameter_info import ParameterInfo, ParameterTags

__all__ = ["ModelHelper"]


class ModelHelper:
    """Every operator is a method, which adds to `net`. `arg_scope` holds default arguments for `brew`'s layers.

    Without `init_params` the layers fill no parameters, and so use those that are in the workspace.
    """

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: "ModelHelper | None" = None,
        arg_scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.init_params = name or "model", init_params
        self.net = core.Net(self.name)
        self.arg_scope = {"order": "NCHW", **(arg_scope or {})}
        self.weights: list[BlobReference] = []
        self.biases: list[BlobReference] = []
        self.param_init_net: core.Net = param_model.param_init_net if param_model else core.Net(f"{self.name}_init")
        self.params: list[BlobReference] = param_model.params if param_model else []
        self.param_to_grad: dict[BlobReference, BlobReference] = param_model.param_to_grad if param_model else {}
        self.grad_map: dict[BlobReference, BlobReference] = {}
        self.gradient_ops_added = False
        self._computed: list[BlobReference] = param_model._computed if param_model else []
        self._infos: dict[str, ParameterInfo] = param_model._infos if param_model else {}

    def get_name(self) -> str:
        return self.name

    def Proto(self) -> Any:
        return self.net.Proto()

    def InitProto(self) -> Any:
        return self.param_init_net.Proto()

    def create_param(self, param_name: str, shape: Sequence[int], initializer: Any, tags: Any = None) -> BlobReference:
        """A second call with the same name gives the same parameter, which the layers then share."""
        blob = core.ScopedBlobReference(param_name)
        if blob not in self._infos:
            self._infos[blob] = initializer.create_param(blob, self.param_init_net, shape)
            self.AddParameter(self._infos[blob].blob, tags)
        elif (known := self._infos[blob].shape) is not None and list(known) != list(shape):
            raise NetError(f"the parameter {str(blob)!r} has the shape {list(known)}, so it cannot be {list(shape)}")
        return self._infos[blob].blob

    def AddParameter(self, param: str, tags: Any = None) -> None:
        blob, tags = BlobReference(param, self.param_init_net), [tags] if isinstance(tags, str) else tags or []
        self._infos.setdefault(blob, ParameterInfo(blob))
        (self._computed if ParameterTags.COMPUTED_PARAM in tags else self.params).append(blob)
        for tag, members in ((ParameterTags.WEIGHT, self.weights), (ParameterTags.BIAS, self.biases)):
            if tag in tags:
                members.append(blob)

    def get_param_info(self, param: str) -> ParameterInfo:
        return self._infos.setdefault(param, ParameterInfo(BlobReference(param, self.param_init_net)))

    def GetParams(self, namescope: str | None = None) -> list[BlobReference]:
        """Those of a name scope, by default the current one."""
        return _within(self.params, namescope)

    def GetComputedParams(self, namescope: str | None = None) -> list[BlobReference]:
        """Those that no gradient changes, such as running means."""
        return _within(self._computed, namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[BlobReference]:
        return self.GetParams(namescope) + self.GetComputedParams(namescope)

    def AddGradientOperators(self, ys: Any, skip: int = 0) -> dict[BlobReference, BlobReference]:
        if self.gradient_ops_added:
            raise NetError(f"the model {self.name!r} has its gradient operators already")
        self.grad_map, self.gradient_ops_added = self.net.AddGradientOperators(ys, skip), True
        self.param_to_grad = {param: self.grad_map[param] for param in self.params if param in self.grad_map}
        return self.grad_map

    def GetOptimizationParamInfo(self, params: Iterable[BlobReference] | None = None) -> list[ParameterInfo]:
        """The parameters that have a gradient, each with it."""
        if not self.gradient_ops_added:
            raise NetError(f"the model {self.name!r} has no gradients yet; call AddGradientOperators first")
        gradients = (
            self.param_to_grad if params is None else {p: self.grad_map[p] for p in params if p in self.grad_map}
        )
        for param, gradient in gradients.items():
            self.get_param_info(param).grad = gradient
        return [self.get_param_info(param) for param in gradients]

    def __getattr__(self, type_: str) -> Callable[..., Any]:
        if type_.startswith("_") or type_ == "net":
            raise AttributeError(type_)
        return getattr(self.net, type_)


def _within(blobs: Iterable[BlobReference], namescope: str | None) -> list[BlobReference]:
    prefix = core.ScopedName("") if namescope is None else namescope and f"{namescope.removesuffix('/')}/"
    return [blob for blob in blobs if str.startswith(blob, prefix)]
