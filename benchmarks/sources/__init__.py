"""Where the benchmark models come from. These modules are imported only to build a model or to run it in PyTorch."""
