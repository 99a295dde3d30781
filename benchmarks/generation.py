"""Generating tokens with each runtime, behind one interface. Each is imported only when it is used."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from benchmarks.runtimes import THREADS, Feeds
from benchmarks.sources.decoders import tool

GENAI, LLAMA_CPP, LLAMA_CPP_FLASH = "genai", "llama.cpp", "llama.cpp, flash"
_CONTEXT = 1280  # tokens, for the peers that allocate their cache at the start


class Decoder(Protocol):
    """Both methods give the logits that follow the last token."""

    def start(self, prompt: Sequence[int]) -> np.ndarray: ...

    def step(self, token: int) -> np.ndarray: ...


def our_session(path: Path, last_row: bool = False) -> Any:
    """With `last_row`, the logits of a prompt's other tokens are left out, as llama.cpp leaves them out."""
    import opruntime

    graph = opruntime.load(path)
    if last_row:
        b = opruntime.Builder.from_graph(graph)
        graph = b.build(*(b.value(value.name) for value in graph.outputs[1:]), last=b.value("logits")[:, -1:])
    return opruntime.Session(graph, threads=THREADS)


def onnx_runtime_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _shapes(session: Any) -> dict[str, Sequence[Any]]:
    return {value.name: value.shape for value in session.get_inputs()}


def _present(past: str) -> str:
    return past.replace("past_key_values", "present")


class _ByHand:
    """A stream's interface on any session's `run`."""

    def __init__(self, session: Any, carried: dict[str, str]) -> None:
        self._session, self._carried, self._state = session, carried, Feeds()

    def run(self, names: list[str], feeds: Feeds) -> list[np.ndarray]:
        results = self._session.run([*names, *self._carried.values()], self._state | feeds)
        self._state = dict(zip(self._carried, results[len(names) :]))
        return results[: len(names)]


def _stream(session: Any, pasts: Sequence[str], by_hand: bool) -> Any:
    carried = {name: _present(name) for name in pasts}
    return _ByHand(session, carried) if by_hand else session.stream(carried)


class OnnxDecoder:
    """A language model in a session of ours or of ONNX Runtime's."""

    def __init__(self, session: Any, by_hand: bool, output: str = "logits", head_size: int = 64) -> None:
        self._session, self._by_hand, self._output, self._shapes = session, by_hand, output, _shapes(session)
        pasts = {name: shape for name, shape in self._shapes.items() if name.startswith("past")}
        self._empty = {name: np.zeros((1, shape[1], 0, head_size), np.float32) for name, shape in pasts.items()}

    def all_logits(self, prompt: Sequence[int]) -> np.ndarray:
        self._stream, self._length = _stream(self._session, list(self._empty), self._by_hand), 0
        return self._run(prompt, self._empty)

    def start(self, prompt: Sequence[int]) -> np.ndarray:
        return self.all_logits(prompt)[-1]

    def step(self, token: int) -> np.ndarray:
        return self._run([token], {})[-1]

    def _run(self, tokens: Sequence[int], state: Feeds) -> np.ndarray:
        first, self._length = self._length, self._length + len(tokens)
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, self._length), np.int64), **state}
        if "position_ids" in self._shapes:
            feeds["position_ids"] = np.arange(first, self._length)[None]
        return self._stream.run([self._output], feeds)[0][0]


class Genai:
    def __init__(self, folder: Path) -> None:
        sys.path.append(tool("genai"))
        import onnxruntime_genai as genai

        genai.disable_telemetry_events()
        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
        self._genai, self._model = genai, genai.Model(config)

    def start(self, prompt: Sequence[int]) -> np.ndarray:
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=_CONTEXT)
        self._generator = self._genai.Generator(self._model, parameters)
        return self._run(prompt)

    def step(self, token: int) -> np.ndarray:
        return self._run([token])

    def _run(self, tokens: Sequence[int]) -> np.ndarray:
        self._generator.append_tokens(np.array(tokens, np.int32))
        return self._generator.get_logits()[0, -1]


class LlamaCpp:
    def __init__(self, path: Path, flash: bool) -> None:
        sys.path.append(tool("llama"))
        from llama_cpp import Llama

        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        self._model = Llama(str(path), n_ctx=_CONTEXT, n_batch=_CONTEXT, flash_attn=flash, verbose=False, **threads)

    def start(self, prompt: Sequence[int]) -> np.ndarray:
        self._model.reset()
        return self._run(prompt)

    def step(self, token: int) -> np.ndarray:
        return self._run([token])

    def _run(self, tokens: Sequence[int]) -> np.ndarray:
        from llama_cpp import llama_get_logits_ith

        self._model.eval(tokens)
        return np.ctypeslib.as_array(llama_get_logits_ith(self._model.ctx, -1), [self._model.n_vocab()]).copy()


class EncoderDecoder:
    """A model whose decoder has a branch for its first step, which also makes the keys and values of the encoding."""

    def __init__(self, folder: Path, load: Callable[[Path], Any], by_hand: bool) -> None:
        self._encoder, self._decoder = load(folder / "encoder_model.onnx"), load(folder / "decoder_model_merged.onnx")
        self._shapes, self._by_hand = _shapes(self._decoder), by_hand

    def logits(self, source: Feeds, prompt: Sequence[int], tokens: Sequence[int]) -> list[np.ndarray]:
        """Those after the prompt, and after each of the tokens."""
        fixed = {"encoder_hidden_states": self._encoder.run(None, source)[0]}
        if "attention_mask" in source:
            fixed["encoder_attention_mask"] = source["attention_mask"]
        pasts = {name: shape for name, shape in self._shapes.items() if name.startswith("past")}
        empty = {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in pasts.items()}
        crossing = [name for name in pasts if ".encoder." in name]
        stream = _stream(self._decoder, [name for name in pasts if name not in crossing], self._by_hand)

        feeds = {"input_ids": np.array([prompt]), "use_cache_branch": np.array([False])}
        first, *encoded = stream.run(["logits", *map(_present, crossing)], feeds | fixed | empty)
        fixed |= dict(zip(crossing, encoded), use_cache_branch=np.array([True]))
        later = [stream.run(["logits"], fixed | {"input_ids": np.array([[token]])})[0] for token in tokens]
        return [logits[0, -1] for logits in (first, *later)]
