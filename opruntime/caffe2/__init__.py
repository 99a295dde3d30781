"""Caffe2's Python API, over our own graph and Session. docs/caffe2.md shows how to move a script."""

from opruntime.caffe2 import caffe2_pb2, core, gradient_checker, workspace

__all__ = ["caffe2_pb2", "core", "gradient_checker", "workspace"]
