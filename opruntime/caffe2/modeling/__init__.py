"""How a ModelHelper makes and tags parameters, as in `caffe2.python.modeling`."""
