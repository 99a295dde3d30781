"""PyTorch modules by workload name, and their export to ONNX."""

from collections.abc import Iterable
from pathlib import Path
from typing import cast

import numpy as np
import torch

from benchmarks.sources import pretrained, small_nets


def torch_module(name: str) -> torch.nn.Module:
    """The module in evaluation mode. It takes the workload's feeds in order, and lists its `output_names`."""
    if name in small_nets.NETS:
        return small_nets.seeded(name)
    return pretrained.LOADERS[name]().eval()


def export(
    module: torch.nn.Module,
    feeds: dict[str, np.ndarray],
    dynamic_axes: dict[str, dict[int, str]],
    path: Path,
    *,
    dynamo: bool,
) -> None:
    """Write one self-contained file, with the torch.export exporter (`dynamo`) or the TorchScript one."""
    if dynamo:
        options: dict = {"dynamic_shapes": module_shapes(module, [dynamic_axes[name] for name in feeds])}
    else:
        options = {"dynamic_axes": dynamic_axes, "opset_version": 17}
    torch.onnx.export(
        module,
        tuple(torch.from_numpy(array) for array in feeds.values()),
        path,
        input_names=list(feeds),
        output_names=list(cast(Iterable[str], module.output_names)),
        dynamo=dynamo,
        external_data=False,
        verbose=False,
        **options,
    )


def module_shapes(module: torch.nn.Module, axes: list[dict[int, str]]) -> tuple:
    """torch.export wants dynamic axes nested as the signature is, and the pretrained wrapper takes `*inputs`."""
    return (tuple(axes),) if isinstance(module, pretrained.FirstOutput) else tuple(axes)
