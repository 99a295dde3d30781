"""Caffe2's Python API, over our own graph and Session. docs/caffe2.md shows how to move a script."""

from opruntime.caffe2 import (
    brew,
    caffe2_pb2,
    core,
    gradient_checker,
    model_helper,
    net_builder,
    net_drawer,
    optimizer,
    utils,
    workspace,
)
from opruntime.caffe2.predictor import mobile_exporter

__all__ = [
    "brew",
    "caffe2_pb2",
    "core",
    "gradient_checker",
    "mobile_exporter",
    "model_helper",
    "net_builder",
    "net_drawer",
    "optimizer",
    "utils",
    "workspace",
]
