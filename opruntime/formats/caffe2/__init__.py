"""Caffe2 nets: their wire format, and the translation of their operators into Builder calls."""
