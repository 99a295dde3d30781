"""ONNX Runtime's exceptions. Each is also an opruntime.Error."""

from opruntime.errors import Error


class Fail(Error): ...


class InvalidArgument(Error): ...


class InvalidGraph(Error): ...


class InvalidProtobuf(Error): ...


class NoSuchFile(Error): ...


class NotImplemented(Error): ...


class RuntimeException(Error): ...


# These are never raised here, and libraries import them to catch them.


class EngineError(Error): ...


class EPFail(Error): ...


class ModelLoaded(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...


# Where ONNX Runtime's choice depends on which of its checks comes first, one class answers to every candidate.


class GraphError(InvalidGraph, Fail, NotImplemented):
    """A model that parses, and cannot be built."""


class KernelError(Fail, InvalidArgument, RuntimeException):
    """A run that failed on feeds of the right types."""


class MissingInputError(InvalidArgument, ValueError): ...


class UsageError(InvalidArgument, RuntimeError):
    """A bad binding, device or setting."""


class ArgumentTypeError(Error, TypeError): ...
