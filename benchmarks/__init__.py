"""Benchmarks against ONNX Runtime, OpenVINO and PyTorch. Run them from the repository root: `python -m benchmarks`."""
