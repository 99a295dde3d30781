"""Benchmarks against ONNX Runtime, OpenVINO and PyTorch. Run them from the repository root: `python -m benchmarks`."""

import os

# These can pin OpenBLAS to the kernels of an older CPU, at half the speed. It reads them once, as NumPy is imported.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
