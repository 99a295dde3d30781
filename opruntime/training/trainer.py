"""The Trainer: it holds the state between steps, and walks a data set."""

import contextlib
import dataclasses
import functools
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from opruntime import formats
from opruntime.errors import Error
from opruntime.formats.files import FilePath
from opruntime.ir import Graph
from opruntime.ir.rewriting import rewrite
from opruntime.kernels import ranks
from opruntime.kernels.precision import accumulator
from opruntime.passes.weights import with_weights
from opruntime.runtime import Session
from opruntime.training import checkpoint
from opruntime.training.checkpoint import Position, State
from opruntime.training.objective import Loss, build_objective, choose_weights
from opruntime.training.optimizers import AdamW, Optimizer, checked_setting
from opruntime.training.progress import progress_bar
from opruntime.training.step_graph import WEIGHT, build_step, inference_mode


class Trainer:
    """Tunes a graph's weights to minimise a loss.

    `loss` is "cross_entropy" or "squared_error", which add an input named "target"; the name of a value in the graph;
    or a function `(builder, output) -> loss`. `weights` holds names or glob patterns, and defaults to all parameters.
    With `distributed`, the ranks of an MPI job train together, starting from rank 0's weights.
    """

    def __init__(
        self,
        graph: Graph,
        loss: Loss,
        weights: str | Iterable[str] | None = None,
        optimizer: Optimizer | None = None,
        *,
        output: str | None = None,
        seed: int = 0,
        distributed: bool = False,
        threads: int | None = None,
        kernels: str = "auto",
    ) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"Trainer takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")
        if not isinstance(optimizer, Optimizer | None):
            raise Error(f"optimizer must be opruntime.SGD(...) or opruntime.AdamW(...), not {optimizer!r}")
        seed = _checked_count("seed", seed, least=0)
        self._world = ranks.world() if distributed else None
        self._rank, self._rank_count = (self._world.rank, self._world.size) if self._world else (0, 1)
        self._optimizer = optimizer or AdamW()
        objective = build_objective(graph, loss, output)
        if self._world:
            own = _numeric_weights(objective.graph)
            first_seed, *arrays = self._world.broadcast([np.array(seed), *own.values()])
            seed, shared = int(first_seed), dict(zip(own, arrays))
            objective = dataclasses.replace(objective, graph=with_weights(objective.graph, shared))
            graph = _with_own_weights(graph, shared)
        self._graph, self._objective = graph, objective
        self._tuned = choose_weights(objective.graph, weights)
        self._step = build_step(objective.graph, self._tuned, self._optimizer, distributed)
        self._session = Session(self._step.graph, threads, kernels)
        self._session._plan_ahead(self._step.updated, self._step.update_inputs, list(self._step.replacements.values()))

        initial, arrays = objective.graph.weights, []
        for slot in self._step.slots:
            array = initial[slot.weight].astype(accumulator(initial[slot.weight].dtype), order="C", copy=False)
            arrays.append(array if slot.role == WEIGHT else np.zeros(array.shape, array.dtype))
        self._state = State(arrays, Position(seed))

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        return self._state.position.steps

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """A copy of each weight that training changes, as it is now."""
        pairs = zip(self._step.slots, self._state.arrays)
        return {slot.weight: array.copy() for slot, array in pairs if slot.role == WEIGHT}

    @property
    def graph(self) -> Graph:
        """The graph that was given, with the weights as they are now, and set for inference."""
        weights = self.weights
        for array in weights.values():
            array.flags.writeable = False  # so that the graph need not copy them again
        return rewrite(_with_own_weights(self._graph, weights), inference_mode, prune=False)

    def save(self, path: FilePath) -> None:
        """Write `graph` as an ordinary ONNX model. Among ranks, only the first writes."""
        if self._rank == 0:
            formats.save(self.graph, path)

    def save_checkpoint(self, path: FilePath) -> None:
        """Write all that is needed to resume, as an .npz file. Among ranks, only the first writes."""
        if self._rank == 0:
            checkpoint.write(path, self._state, self._step.slots, self._frozen_fingerprint)

    def load_checkpoint(self, path: FilePath) -> None:
        """Go on from a checkpoint that a Trainer with the same graph, weights and kind of optimizer wrote."""
        if self._world:
            self._world.meet("load_checkpoint")  # the first rank may still be writing it
        self._state = checkpoint.read(path, self._state, self._step.slots, self._frozen_fingerprint)

    @functools.cached_property
    def _frozen_fingerprint(self) -> int:
        changing = {slot.weight for slot in self._step.slots}
        weights = _numeric_weights(self._objective.graph)
        return checkpoint.fingerprint({name: array for name, array in weights.items() if name not in changing})

    def step(self, feeds: Mapping[str, Any], learning_rate: float | None = None) -> float:
        """Update the weights on one batch, and give its loss before the update. A step that fails changes nothing."""
        return self._advance(feeds, learning_rate, self._state.position)

    def fit(
        self,
        data: Mapping[str, Any],
        epochs: int = 1,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        on_step: Callable[[float], object] | None = None,
    ) -> list[float]:
        """Pass over the examples, which lie along each array's first axis, and give each epoch's mean loss.

        A `fit` that was interrupted, or a checkpoint from inside one, goes on where it stopped. `on_step(loss)` is
        called after each step. Ranks are all given the same data, and share out each batch.
        """
        epochs, batch_size = _checked_count("epochs", epochs, least=0), _checked_count("batch_size", batch_size)
        arrays = {name: np.asarray(array) for name, array in self._objective.checked_feeds(data).items()}
        length, means = _example_count(arrays), []
        if self._state.position.rows >= length:
            raise Error(f"the interrupted fit had done {self._state.position.rows} examples, and there are {length}")
        with progress_bar(epochs * length, wanted=self._rank == 0) as show:
            while (start := self._state.position).fit_epochs < epochs:
                rng = np.random.default_rng([start.seed, start.epochs])
                order, total = rng.permutation(length) if shuffle else np.arange(length), 0.0
                for first in range(start.rows, length, batch_size):
                    rows = order[first : first + batch_size]
                    done, own = first + len(rows), np.array_split(rows, self._rank_count)[self._rank]
                    batch = {name: array[own] if array.ndim else array for name, array in arrays.items()}
                    loss = self._advance(batch, None, _moved_to(self._state.position, done, length))
                    total += loss * len(rows)
                    mean = total / (done - start.rows)
                    show(start.fit_epochs * length + done, f"epoch {start.fit_epochs + 1}/{epochs}, loss {mean:.4g}")
                    if on_step is not None:
                        on_step(loss)
                means.append(mean)
        self._state = State(self._state.arrays, dataclasses.replace(self._state.position, fit_epochs=0))
        return means

    def _advance(self, batch: Mapping[str, Any], rate: float | None, position: Position) -> float:
        """Take a step, after which the position in the data is the given one."""
        feeds, step = self._objective.checked_feeds(batch), self._step
        if overridden := feeds.keys() & self._tuned:
            raise Error(f"{min(overridden)!r} is being tuned, so it cannot be fed")
        if rate is None:
            schedule = self._optimizer.learning_rate
            rate = schedule(position.steps) if callable(schedule) else schedule
        count = self._objective.term_count(feeds)
        if count == 0 and not self._world:
            raise Error("the batch is empty")
        feeds[step.rate] = np.array(checked_setting("the learning rate", rate))
        feeds[step.step] = np.array(position.steps + 1.0)
        feeds[step.key] = np.array([position.seed, position.steps, self._rank], np.int64)
        feeds[step.count] = np.array(float(count))

        feeds.update(zip((slot.input for slot in step.slots), self._state.arrays))
        if self._world:
            feeds.update(self._sums_over_ranks(feeds))
        loss, gradient_total, *results = self._session.run(None, feeds)
        if not np.isfinite(loss) or not np.isfinite(gradient_total):
            fault = "a gradient is not finite" if np.isfinite(loss) else f"the loss is {loss}"
            raise Error(
                f"at step {position.steps + 1} {fault}, so the weights were left as they were. "
                "Look for NaN or infinity in the batch, or lower the learning rate"
            )
        # The update overwrites the state, which spares a second copy of it, so nothing may stop it half way.
        feeds.update(zip((value.name for value in step.graph.outputs[2:]), results))
        with _interrupts_deferred():
            arrays = self._session._update(step.replacements, {name: feeds[name] for name in step.update_inputs})
            self._state = State(arrays, dataclasses.replace(position, steps=position.steps + 1))
        return float(loss)

    def _sums_over_ranks(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run up to the Allreduce and then that alone, so that the runs on either side can use generated code."""
        exchange = self._step.exchange
        assert exchange is not None
        sent, received = [value.name for value in exchange.operands], [value.name for value in exchange.outputs]
        if feeds[self._step.count]:
            own = self._session.run(sent, feeds)
        else:
            own = [np.zeros(value.dims, value.dtype) for value in exchange.operands]  # type: ignore[arg-type]
        return dict(zip(received, self._session.run(received, dict(zip(sent, own)))))


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        handler(*received[0])


def _numeric_weights(graph: Graph) -> dict[str, np.ndarray]:
    return {name: array for name, array in graph.weights.items() if not array.dtype.hasobject}


def _with_own_weights(graph: Graph, arrays: Mapping[str, np.ndarray]) -> Graph:
    """A loss may have weights too, which the model lacks."""
    return with_weights(graph, {name: array for name, array in arrays.items() if name in graph.values})


def _checked_count(name: str, number: Any, least: int = 1) -> int:
    if not isinstance(number, int | np.integer) or not least <= number < 2**63:
        raise Error(f"{name} must be an integer of at least {least}, not {number!r}")
    return int(number)


def _example_count(arrays: Mapping[str, np.ndarray]) -> int:
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise Error(f"every array needs the same number of examples, and at least one, but they have {lengths}")
    return max(lengths.values())


def _moved_to(position: Position, rows: int, length: int) -> Position:
    if rows < length:
        return dataclasses.replace(position, rows=rows)
    return dataclasses.replace(position, rows=0, epochs=position.epochs + 1, fit_epochs=position.fit_epochs + 1)
