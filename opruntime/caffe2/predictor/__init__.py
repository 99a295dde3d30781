"""Exporting trained nets, as `caffe2.python.predictor` does."""
