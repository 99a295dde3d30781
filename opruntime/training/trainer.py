"""The Trainer: it holds the state between steps, and walks a data set."""

import contextlib
import dataclasses
import math
import numbers
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime import formats
from opruntime.errors import Error, did_you_mean
from opruntime.formats.files import FilePath
from opruntime.ir import Graph, TensorType, collector
from opruntime.ir.packed import PackedArray, stored
from opruntime.ir.rewriting import rewrite
from opruntime.kernels import ranks
from opruntime.kernels.precision import accumulator
from opruntime.lazy import cached_property
from opruntime.passes.weights import with_data
from opruntime.runtime.feeds import USAGE, convert
from opruntime.training import checkpoint, selection
from opruntime.training.batches import Batches, Examples, next_epoch
from opruntime.training.caches import empty_caches
from opruntime.training.checkpoint import Position, State
from opruntime.training.engine import Engine
from opruntime.training.modes import inference_mode, running_statistics
from opruntime.training.objective import Loss, build_objective
from opruntime.training.optimizers import Optimizer, checked_count
from opruntime.training.progress import progress_bar
from opruntime.training.updating import Slot, Updater

Data = Mapping[str, Any] | Iterable[Any]


class Trainer:
    """Tunes a graph's weights to minimise a loss.

    `loss` is a built-in one, which adds an input named "target"; the name of a value in the graph; or a function
    `(builder, output) -> loss`. `weights` and `exclude` hold names or glob patterns, and `optimizer` may be a dict by
    pattern. Every `accumulate`th step updates, by the mean of the gradients, scaled down to `clip_norm` as a whole.
    `memory_budget` is the bytes that activations may take. With `distributed`, the ranks of an MPI job train together.
    """

    @collector.paused()
    def __init__(
        self,
        graph: Graph,
        loss: Loss,
        weights: selection.Patterns | None = None,
        optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
        *,
        output: str | None = None,
        exclude: selection.Patterns = (),
        clip_norm: float | None = None,
        accumulate: int = 1,
        memory_budget: float | None = None,
        seed: int = 0,
        distributed: bool = False,
        threads: int | None = None,
        kernels: str = "auto",
    ) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"Trainer takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")
        for name, limit in (("clip_norm", clip_norm), ("memory_budget", memory_budget)):
            if limit is not None and not (isinstance(limit, numbers.Real) and limit > 0):
                raise Error(f"{name} must be a number above 0, or None, not {limit!r}")
        seed = checked_count("seed", seed, least=0)
        self._clip_norm, self._accumulate = clip_norm or math.inf, checked_count("accumulate", accumulate)
        self._patterns = None if weights is None else selection.as_patterns("weights", weights)
        self._excluded = selection.as_patterns("exclude", () if exclude is None else exclude)
        self._world = ranks.world() if distributed else None
        self._rank, self._rank_count = (self._world.rank, self._world.size) if self._world else (0, 1)
        objective = build_objective(graph, loss, output)
        if self._world:
            own = _numeric_weights(objective.graph)
            first_seed, *arrays = self._world.broadcast([np.array(seed), *own.values()])
            seed, shared = int(first_seed), dict[str, Any](zip(own, arrays))
            for name, like in objective.graph.stored_weights.items():
                if isinstance(like, PackedArray):
                    shared[name] = dataclasses.replace(like, data=shared[name])
            objective = dataclasses.replace(objective, graph=with_data(objective.graph, shared))
            graph = _with_own_weights(graph, shared)
        self._graph, self._objective = graph, objective
        self._tuned = selection.choose_weights(objective.graph, self._patterns, self._excluded, graph)
        self._optimizers = selection.assign_optimizers(self._tuned, optimizer)
        self._statistics = [name for name in running_statistics(objective.graph) if name not in self._optimizers]
        self.validation_losses: list[float] = []
        """For each epoch of the last `fit` that had validation data, the mean loss on it."""

        initial = objective.graph.weights
        self._types = [TensorType(accumulator(initial[name].dtype), initial[name].shape) for name in self._tuned]
        self._engine = Engine(graph, objective.graph, self._tuned, self._statistics, memory_budget, threads, kernels)
        scales = clip_norm is not None or self._accumulate > 1
        self._updater = Updater(self._optimizers, self._types, scales, self._engine.session_for)
        self._slots, arrays = [*self._updater.slots, *map(Slot, self._statistics)], []
        for slot in self._slots:
            array = initial[slot.weight].astype(accumulator(initial[slot.weight].dtype), order="C", copy=False)
            arrays.append(array if slot == Slot(slot.weight) else np.zeros(array.shape, array.dtype))
        self._state = State(arrays, Position(seed))

        backward = self._engine.backward()
        if not objective.caches:  # empty ones get a plan of their own, in the first step
            backward._plan_ahead(None, [info.name for info in backward.get_inputs()])
        self._updater.plan_ahead(self._accumulate > 1)

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        return self._state.position.steps

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """A copy of each weight that training changes, as it is now."""
        return {name: array.copy() for name, array in self._current.items()}

    @property
    def _current(self) -> dict[str, np.ndarray]:
        return {name: array for (name, role), array in zip(self._slots, self._state.arrays) if role == "weight"}

    @property
    def graph(self) -> Graph:
        """The graph that was given, with the weights as they are now, and set for inference."""
        weights = self.weights
        for array in weights.values():
            array.flags.writeable = False  # so that the graph need not copy them again
        return rewrite(_with_own_weights(self._graph, weights), inference_mode, prune=False)

    def summary(self) -> str:
        """Which weights are tuned and how many numbers that is, and which are left out and why."""
        chosen = self._optimizers, self._statistics, self._patterns, self._excluded
        return selection.summary(self._graph, self._objective.graph, *chosen)

    def explain(self, feeds: Mapping[str, Any]) -> str:
        """The plan of the forward and backward pass for this batch, as `Session.explain` gives it."""
        feeds = self._for_backward(self._objective.feeds(feeds))
        return self._engine.backward_for(feeds).explain(feeds)

    def save(self, path: FilePath) -> None:
        """Write `graph` as an ordinary ONNX model. Among ranks, only the first writes."""
        if self._rank == 0:
            formats.save(self.graph, path)

    def save_checkpoint(self, path: FilePath) -> None:
        """Write all that is needed to resume, as an .npz file. Among ranks, only the first writes."""
        if self._rank == 0:
            checkpoint.write(path, self._state, self._slots, self._tuned, self._frozen_fingerprint)

    def load_checkpoint(self, path: FilePath) -> None:
        """Go on from a checkpoint that a Trainer with the same graph, weights and kinds of optimizer wrote."""
        if self._world:
            self._world.meet("load_checkpoint")  # the first rank may still be writing it
        state = checkpoint.read(path, self._state, self._slots, self._tuned, self._frozen_fingerprint)
        if state.position.accumulated >= self._accumulate:
            raise Error(
                f"{formats.files.describe(path)} does not fit this Trainer: it has accumulated "
                f"{state.position.accumulated} steps towards an update, and accumulate is {self._accumulate}"
            )
        self._state = state

    @cached_property
    def _frozen_fingerprint(self) -> int:
        changing, weights = self._current, _numeric_weights(self._objective.graph)
        return checkpoint.fingerprint({name: array for name, array in weights.items() if name not in changing})

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """Like `Session(trainer.graph).run`, but it plans once, however the weights change."""
        if not isinstance(feeds, Mapping):
            raise Error(USAGE)
        feeds = {**feeds, **empty_caches(self._graph, self._objective.caches, feeds)}
        return self._engine.forward.run(output_names, self._with_weights(feeds, self._graph))

    def evaluate(self, data: Data, batch_size: int = 32) -> float:
        """The mean loss in inference mode on data as `fit` takes it."""
        return self._evaluate(self._data_set(data, batch_size, shuffle=False, passes=1))

    def step(self, feeds: Mapping[str, Any], learning_rate: float | None = None) -> float:
        """Learn from one batch, and give its loss before the update. A step that fails changes nothing."""
        return self._step(feeds, learning_rate, self._state.position)

    def gradients(self, feeds: Mapping[str, Any]) -> tuple[float, dict[str, np.ndarray]]:
        """The first half of `step`, which changes nothing: the batch's loss, and the gradient of each tuned weight."""
        loss, gradients, _ = self._differentiate(feeds)
        return loss, dict(zip(self._tuned, gradients))

    def update(self, gradients: Mapping[str, Any], learning_rate: float | None = None) -> None:
        """The second half, from these gradients. They are accumulated and clipped, and averaged over ranks."""
        if not isinstance(gradients, Mapping):
            raise Error("update takes a dict from the name of each tuned weight to its gradient")
        for name in gradients.keys() - self._optimizers.keys():
            raise Error(f"{name!r} is not being tuned.{did_you_mean(name, self._tuned)}")
        for name in self._optimizers.keys() - gradients.keys():
            raise Error(f"update needs a gradient for every tuned weight, and has none for {name!r}")
        arrays = [np.array(convert(name, gradients[name], type_)) for name, type_ in zip(self._tuned, self._types)]
        (arrays,) = self._averaged([(arrays, 1)])
        self._learn(arrays, self._state.arrays[len(self._updater.slots) :], learning_rate, self._state.position)

    def fit(
        self,
        data: Data,
        epochs: int = 1,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        validation: Data | None = None,
        on_step: Callable[[float], object] | None = None,
    ) -> list[float]:
        """Pass over the data, and give each epoch's mean loss.

        It is a dict of arrays with examples along their first axis, or any iterable of batches. A `fit` that was
        interrupted, or a checkpoint from inside one, goes on where it stopped. `on_step(loss)` is called after each
        step, and the loss on `validation` is added to `validation_losses` after each epoch.
        """
        epochs, means = checked_count("epochs", epochs, least=0), []
        training = self._data_set(data, batch_size, shuffle, epochs)
        held_out = None if validation is None else self._data_set(validation, batch_size, False, epochs)
        self.validation_losses, length, note = [], training.length, ""
        with progress_bar(length and epochs * length, wanted=self._rank == 0) as show:
            while (start := self._state.position).fit_epochs < epochs:
                total, count = 0.0, 0
                for feeds, examples, done in training.epoch(start):
                    loss = self._step(feeds, None, training.moved(self._state.position, done))
                    total, count = total + loss * examples, count + examples
                    caption = f"epoch {start.fit_epochs + 1}/{epochs}, loss {total / max(count, 1):.4g}{note}"
                    show(start.fit_epochs * (length or 0) + done, caption)
                    if on_step is not None:
                        on_step(loss)
                if self._state.position.epochs == start.epochs:  # only now is an iterable known to have ended
                    self._state = dataclasses.replace(self._state, position=next_epoch(self._state.position))
                means += [total / count] if count else []
                if held_out is not None:
                    self.validation_losses.append(self._evaluate(held_out))
                    note = f", validation {self.validation_losses[-1]:.4g}"
        self._state = dataclasses.replace(self._state, position=dataclasses.replace(self._state.position, fit_epochs=0))
        return means

    def _data_set(self, data: Data, batch_size: int, shuffle: bool, passes: int) -> Examples | Batches:
        batch_size = checked_count("batch_size", batch_size)
        if isinstance(data, Mapping):
            return Examples(self._objective, data, batch_size, shuffle, self._rank, self._rank_count)
        return Batches(self._objective, data, passes)

    def _evaluate(self, data: Examples | Batches) -> float:
        totals = np.zeros(2)
        for batch in data.epoch(Position(seed=0)):
            feeds = self._objective.feeds(batch.feeds)
            if weight := self._objective.weight(feeds):
                (loss,) = self._engine.loss.run(None, self._with_weights(feeds, self._objective.graph))
                totals += loss.item() * weight, weight
        total, weight = self._world.sum([totals])[0] if self._world else totals
        return float(total / weight) if weight else 0.0

    def _with_weights(self, feeds: dict[str, Any], graph: Graph) -> dict[str, Any]:
        names = self._engine.inputs.weights
        if overridden := feeds.keys() & names.keys():
            raise Error(f"{min(overridden)!r} is being tuned, so it cannot be fed")
        return feeds | {names[name]: array for name, array in self._current.items() if name in graph.values}

    def _for_backward(self, feeds: dict[str, Any]) -> dict[str, Any]:
        key = np.array([self._state.position.seed, self.steps, self._rank], np.int64)
        return self._with_weights(feeds, self._objective.graph) | {self._engine.inputs.key: key}

    def _differentiate(self, batch: Mapping[str, Any]) -> tuple[float, list[np.ndarray], list[np.ndarray]]:
        """The loss, the gradients and the new running statistics, of all ranks' batches."""
        feeds = self._objective.feeds(batch)
        size, weight, feeds = self._objective.size(feeds), self._objective.weight(feeds), self._for_backward(feeds)
        if size:
            loss, *results = self._engine.backward_for(feeds).run(None, feeds)
        elif self._world:
            loss, results = np.zeros(()), [np.zeros_like(array) for array in self._current.values()]
        else:
            raise Error("the batch is empty")
        gradients, statistics = results[: len(self._tuned)], results[len(self._tuned) :]
        (loss, *gradients), (share, *statistics) = self._averaged(
            [([loss.astype(np.float64), *gradients], weight), ([np.ones(()), *statistics], size)]
        )
        if not share:
            raise Error("the batch is empty on every rank")
        return float(loss), gradients, statistics

    def _averaged(self, groups: Sequence[tuple[list[np.ndarray], float]]) -> list[list[np.ndarray]]:
        """Over the ranks, in one sum. Each group of arrays has its own weight on this rank, and is overwritten."""
        if not self._world:
            return [arrays for arrays, _ in groups]
        weighted = [np.multiply(array, weight, out=array) for arrays, weight in groups for array in arrays]
        totals, *sums = self._world.sum([np.array([weight for _, weight in groups], np.float64), *weighted])
        parts = iter(sums)
        return [
            [np.divide(part := next(parts), float(total) or 1, out=part) for _ in arrays]
            for (arrays, _), total in zip(groups, totals)
        ]

    def _step(self, batch: Mapping[str, Any], rate: float | None, position: Position) -> float:
        """Take a step, after which the position in the data is the given one."""
        loss, gradients, statistics = self._differentiate(batch)
        if not math.isfinite(loss):
            raise self._not_finite(f"the loss is {loss}")
        self._learn(gradients, statistics, rate, position)
        return loss

    def _learn(
        self, gradients: list[np.ndarray], statistics: list[np.ndarray], rate: float | None, position: Position
    ) -> None:
        state, updater, count = self._state, self._updater, position.accumulated + 1
        sums = updater.added(gradients, state.sums) if state.sums else gradients
        norm, factors = updater.norm(sums) / count, updater.factors(rate, position.updates)
        if not math.isfinite(norm) or not all(np.isfinite(array).all() for array in statistics):
            raise self._not_finite("a gradient is not finite")
        position = dataclasses.replace(position, steps=position.steps + 1, accumulated=count)
        arrays = state.arrays[: len(updater.slots)]
        if count < self._accumulate:
            self._state = State([*arrays, *statistics], position, sums)
            return
        scale = (self._clip_norm / norm if norm > self._clip_norm else 1) / count
        with _interrupts_deferred():  # the update overwrites the state, so nothing may stop it half way
            arrays = updater.updated(arrays, sums, scale, factors)
            position = dataclasses.replace(position, updates=position.updates + 1, accumulated=0)
            self._state = State([*arrays, *statistics], position)

    def _not_finite(self, fault: str) -> Error:
        return Error(
            f"at step {self.steps + 1} {fault}, so the weights were left as they were. "
            "Look for NaN or infinity in the batch, or lower the learning rate"
        )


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
    return {name: stored(array) for name, array in graph.stored_weights.items() if not array.dtype.hasobject}


def _with_own_weights(graph: Graph, arrays: Mapping[str, np.ndarray]) -> Graph:
    """A loss may have weights too, which the model lacks."""
    return with_data(graph, {name: array for name, array in arrays.items() if name in graph.values})
