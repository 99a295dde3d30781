"""Giving two runtimes the same value where a model turns a last-bit difference into a large one."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from benchmarks import runtimes
from benchmarks.runtimes import Feeds

# Kokoro takes the phase of an STFT, which jumps by 2π on a last-bit difference: ONNX Runtime's waveform changes by 60%
# and more with its optimiser off, but by 1e-5 with this value held fixed.
KOKORO_PHASE = "/decoder/decoder/generator/Concat_3_output_0"
# It also rounds each phoneme's duration to whole frames, so that a quantised file may give a longer waveform.
KOKORO_DURATIONS, KOKORO_FRAMES = "/encoder/Div_output_0", "/encoder/Round_output_0"


def _float_value(name: str, rank: int | None = None) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None if rank is None else [None] * rank)


def _input_for(value: str) -> str:
    return f"pinned {value}"


def with_values(path: Path, values: Sequence[str], all_feeds: Sequence[Feeds]) -> list[Feeds]:
    """The feeds of a pinned model: these, and the values that ONNX Runtime computes from them."""
    model = onnx.load(path)
    model.graph.output.extend(map(_float_value, values))
    exposed = runtimes.onnx_runtime(model.SerializeToString())
    return [feeds | dict(zip(map(_input_for, values), exposed(feeds)[-len(values) :])) for feeds in all_feeds]


@contextlib.contextmanager
def pinned(path: Path, values: Sequence[str], example: Feeds, shown: Sequence[str] = ()) -> Iterator[Path]:
    """A copy of the model in which the nodes that read these values read inputs. `shown` are further outputs."""
    model = onnx.load(path)
    model.graph.input.extend(_float_value(name, example[name].ndim) for name in map(_input_for, values))
    model.graph.output.extend(map(_float_value, shown))
    for node in model.graph.node:
        node.input[:] = [_input_for(name) if name in values else name for name in node.input]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        onnx.save(model, copy := Path(folder) / "pinned.onnx")
        yield copy
