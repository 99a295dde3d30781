"""Run ONNX models, build graphs in code, and generate gradient graphs. docs/api.md lists the public names."""

import importlib
from typing import TYPE_CHECKING, Any

from opruntime import limits, ops, providers
from opruntime.errors import Error

if TYPE_CHECKING:  # for editors and type checkers, which cannot follow `__getattr__`
    from opruntime.autodiff import grad, hessian, jacobian, jvp, vmap
    from opruntime.formats import load, save, to_onnx
    from opruntime.formats.adapters import load_lora, save_lora
    from opruntime.ir import Builder, Graph, Value
    from opruntime.ops.custom import custom_operator
    from opruntime.passes.editing import cut, replace
    from opruntime.passes.lora import lora, merge_lora
    from opruntime.passes.order import to_order
    from opruntime.runtime import Session
    from opruntime.tools.gradient_check import check_gradients
    from opruntime.training import SGD, AdamW, CrossEntropy, Trainer

providers.operators.append(ops.provide)
providers.grad = lambda *given: importlib.import_module("opruntime.autodiff.inline_grad").grad_of_values(*given)
providers.call = lambda *given: importlib.import_module("opruntime.passes.editing").call(*given)
providers.with_weights = lambda *given: importlib.import_module("opruntime.passes.editing").with_weights(*given)
providers.numpy = lambda: importlib.import_module("opruntime.numpy_api")

# Names load on first use, so that importing the package costs nothing.
_HOMES = {
    "Builder": "opruntime.ir",
    "Graph": "opruntime.ir",
    "Value": "opruntime.ir",
    "Session": "opruntime.runtime",
    "Trainer": "opruntime.training",
    "SGD": "opruntime.training",
    "AdamW": "opruntime.training",
    "check_gradients": "opruntime.tools.gradient_check",
    "custom_operator": "opruntime.ops.custom",
    "cut": "opruntime.passes.editing",
    "grad": "opruntime.autodiff",
    "hessian": "opruntime.autodiff",
    "jacobian": "opruntime.autodiff",
    "jvp": "opruntime.autodiff",
    "load": "opruntime.formats",
    "save": "opruntime.formats",
    "replace": "opruntime.passes.editing",
    "lora": "opruntime.passes.lora",
    "merge_lora": "opruntime.passes.lora",
    "load_lora": "opruntime.formats.adapters",
    "save_lora": "opruntime.formats.adapters",
    "CrossEntropy": "opruntime.training",
    "to_onnx": "opruntime.formats",
    "to_order": "opruntime.passes.order",
    "vmap": "opruntime.autodiff",
}
_SUBMODULES = ("backend", "caffe2", "onnxruntime")

__all__ = [
    "SGD",
    "AdamW",
    "Builder",
    "CrossEntropy",
    "Error",
    "Graph",
    "Session",
    "Trainer",
    "Value",
    "check_gradients",
    "custom_operator",
    "cut",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "limits",
    "load",
    "load_lora",
    "lora",
    "merge_lora",
    "replace",
    "save",
    "save_lora",
    "to_onnx",
    "to_order",
    "vmap",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
