"""RE2's regular expressions, which ONNX specifies, matched in linear time. `re` can be made to run for ever."""

from opruntime.kernels.regular_expressions.automaton import Automaton

__all__ = ["Automaton"]
