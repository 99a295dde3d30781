"""What the recurrent operators' inputs and attributes mean, for shape rules, kernels and expansions alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opruntime.errors import Error, did_you_mean
from opruntime.ir import Dim, dims, shapes
from opruntime.kernels.recurrent import Activation, Cell, Direction, gru_cell, lstm_cell, rnn_cell

_PARAMETERS: dict[str, tuple[float, ...]] = {
    "Sigmoid": (),
    "Tanh": (),
    "Relu": (),
    "Softsign": (),
    "Softplus": (),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
    "Elu": (1.0,),
    "Affine": (1.0, 0.0),
    "ScaledTanh": (1.0, 1.0),
    "HardSigmoid": (0.2, 0.5),
}
"""The default alpha and beta of each activation, as far as it takes them."""

_BY_LOWER_CASE = {name.lower(): name for name in _PARAMETERS}


class Inputs(NamedTuple):
    """The inputs by their ONNX names: values, arrays or shapes."""

    X: Any
    W: Any
    R: Any
    B: Any = None
    sequence_lens: Any = None
    initial_h: Any = None
    initial_c: Any = None
    P: Any = None

    def map(self, function: Callable[[Any], Any]) -> "Inputs":
        return Inputs(*(None if x is None else function(x) for x in self))


RANKS = Inputs(3, 3, 3, 2, 1, 3, 3, 2)


class Sizes(NamedTuple):
    steps: Dim
    directions: int
    batch: Dim
    hidden: Dim


def direction_flags(attributes: Mapping[str, Any]) -> tuple[bool, ...]:
    """For each direction, whether it runs backwards."""
    return {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}[attributes["direction"]]


@dataclass(frozen=True)
class Layer:
    """One of the three operators."""

    name: str
    cell: Cell
    gates: int
    states: int
    default_activations: tuple[str, ...]

    def initial_states(self, inputs: Inputs) -> Sequence[Any]:
        return (inputs.initial_h, inputs.initial_c)[: self.states]

    def sizes(self, given: Inputs, attributes: Mapping[str, Any]) -> Sizes:
        """Check the inputs' shapes against each other."""
        for name, shape, rank in zip(Inputs._fields, given, RANKS):
            if shape is not None and len(shape) != rank:
                raise Error(f"{name} must have rank {rank}, not {len(shape)}")
        steps, batch, features = given.X
        if attributes["layout"]:
            steps, batch = batch, steps
        count = len(direction_flags(attributes))
        hidden = given.R[2] if attributes["hidden_size"] is None else attributes["hidden_size"]
        if dims.below(hidden, 1):
            raise Error(f"the hidden size must be positive, not {hidden}")
        state, rows = (batch, count, hidden) if attributes["layout"] else (count, batch, hidden), self.gates * hidden
        expected = Inputs(
            X=given.X,
            W=(count, rows, features),
            R=(count, rows, hidden),
            B=(count, 2 * rows),
            sequence_lens=(batch,),
            initial_h=state,
            initial_c=state,
            P=(count, 3 * hidden),
        )
        for name, shape, wanted in zip(Inputs._fields, given, expected):
            if shape is not None and shape != wanted:
                shapes.same_shape(shape, wanted, f"the shape of {name} and the one that X and the attributes imply")
        return Sizes(steps, count, batch, hidden)

    def activations(self, attributes: Mapping[str, Any]) -> list[Activation]:
        """Those of every direction in turn. Each takes the next alpha and beta only if it has a use for them."""
        defaults = self.default_activations * len(direction_flags(attributes))
        names = attributes["activations"] or defaults
        if len(names) not in (len(defaults), 2 * len(self.default_activations)):
            raise Error(f"activations must name {len(defaults)} functions, not {len(names)}")
        if attributes["clip"] is not None and not attributes["clip"] > 0:
            raise Error(f"clip must be positive, not {attributes['clip']}")
        given = [iter(attributes[name] or ()) for name in ("activation_alpha", "activation_beta")]
        activations = []
        for written in names[: len(defaults)]:
            if (name := _BY_LOWER_CASE.get(written.lower())) is None:
                raise Error(f"there is no activation {written!r}.{did_you_mean(written, _PARAMETERS)}")
            parameters = dict(zip(("alpha", "beta"), map(next, given, _PARAMETERS[name])))
            activations.append(Activation(name, clip=attributes["clip"], **parameters))
        return activations

    def directions(
        self, inputs: Inputs, size: Any, attributes: Mapping[str, Any], pick: Callable[[Any, int], Any]
    ) -> list[Direction]:
        """`pick(x, index)` takes one direction's part of a weight."""
        activations, each = self.activations(attributes), len(self.default_activations)
        return [
            Direction(
                size=size,
                w=pick(inputs.W, index),
                r=pick(inputs.R, index),
                bias=None if inputs.B is None else pick(inputs.B, index),
                peepholes=None if inputs.P is None else pick(inputs.P, index),
                activations=activations[index * each : (index + 1) * each],
                backwards=backwards,
                variant=bool(attributes.get("input_forget") or attributes.get("linear_before_reset")),
            )
            for index, backwards in enumerate(direction_flags(attributes))
        ]


LAYERS = {
    "RNN": Layer("RNN", rnn_cell, gates=1, states=1, default_activations=("Tanh",)),
    "GRU": Layer("GRU", gru_cell, gates=3, states=1, default_activations=("Sigmoid", "Tanh")),
    "LSTM": Layer("LSTM", lstm_cell, gates=4, states=2, default_activations=("Sigmoid", "Tanh", "Tanh")),
}
