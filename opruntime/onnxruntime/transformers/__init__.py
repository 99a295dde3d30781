"""Of ONNX Runtime's tools for transformers, only what Optimum needs to run a model."""
