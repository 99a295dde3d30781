"""ONNX in and out. docs/onnx.md describes both directions."""
