"""Models that step with a cache: prompts, single tokens, and encoder-decoders from their input to their last token."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import command, generation
from benchmarks.fresh_process import compare_processes
from benchmarks.generation import GENAI, LLAMA_CPP, LLAMA_CPP_FLASH, Decoder, EncoderDecoder, OnnxDecoder
from benchmarks.results import OURS, Row
from benchmarks.runtimes import ORT
from benchmarks.sources.decoders import folder
from benchmarks.sources.llama_cpp import gguf_file
from benchmarks.timing import PAUSE_SECONDS, Call, Schedule, compare, describe, relative_error

LANGUAGE_MODELS = ("smollm2_int4", "smollm2_fp32", "smollm2_standard")
ENCODER_DECODERS = ("whisper_tiny", "t5_small")
ROWS = [f"{model} {length}" for model in LANGUAGE_MODELS for length in (128, 1024)]
BY_HAND = f"{OURS}, by hand"
STEPS = 40

TEXT = """The harbour town woke late in winter. Fishing boats that had gone out before dawn came back one by one, and
the people who bought their catch stood on the quay with their hands in their pockets, talking about the weather and the
price of fuel. A baker on the main street opened her shutters at seven. She had learned the trade from her father, who
believed that bread should be made slowly, and she still mixed the dough on the evening before and let it rise in the
cold. Children passed her window on their way to school, and some of them stopped to look at the cakes. By noon the fog
had usually lifted, so that one could see the lighthouse at the end of the sea wall and the low hills on the other side
of the bay. Visitors were rare at that time of year. Those who came wanted to walk along the cliffs, to count the birds,
or simply to be left alone for a week with a pile of books.""".replace("\n", " ")


def tokens_of(model: str, count: int) -> list[int]:
    """The text, repeated as often as it takes."""
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(folder(model) / "tokenizer.json")).encode(TEXT, add_special_tokens=False).ids
    return np.resize(ids, count).tolist()


def loaders(model: str) -> dict[str, Callable[[], Decoder]]:
    """ONNX Runtime comes first. By hand, we run the file as it is, and so compute every row of a prompt's logits."""
    path, four_bits = folder(model) / "model.onnx", "int4" in model
    return {
        ORT: lambda: OnnxDecoder(generation.onnx_runtime_session(path), by_hand=True),
        OURS: lambda: OnnxDecoder(generation.our_session(path, last_row=True), by_hand=False, output="last"),
        BY_HAND: lambda: OnnxDecoder(generation.our_session(path), by_hand=True),
        # It cannot run the standard export, and gets the same weights in its own float32 file.
        GENAI: lambda: generation.Genai(folder("smollm2_int4" if four_bits else "smollm2_fp32")),
        LLAMA_CPP: lambda: generation.LlamaCpp(gguf_file(four_bits), flash=False),
        LLAMA_CPP_FLASH: lambda: generation.LlamaCpp(gguf_file(four_bits), flash=True),
    }


def tolerance(model: str, runtime: str) -> float:
    """Rounding activations to 8 bits makes 4-bit logits vary. llama.cpp has a float16 cache, and its own 4 bits."""
    if runtime in (LLAMA_CPP, LLAMA_CPP_FLASH):
        return 0.5 if "int4" in model else 2e-2
    return 0.1 if "int4" in model else 1e-3


def generate(decoder: Decoder, tokens: Sequence[int]) -> tuple[list[np.ndarray], float, float]:
    """The first and last logits, and the milliseconds of the prompt and of the median step."""
    clock, logits = [time.perf_counter()], [decoder.start(tokens[:-STEPS]).copy()]
    clock.append(time.perf_counter())
    for token in tokens[-STEPS:]:
        last = decoder.step(token)
        clock.append(time.perf_counter())
    prompt, *steps = 1e3 * np.diff(clock)
    return [*logits, last], float(prompt), float(statistics.median(steps))


@functools.cache
def _timings(name: str, quick: bool) -> tuple[dict[str, float], dict[str, float], list[str]]:
    """Each runtime's best prompt and best step, which three tables share, and the notes on those that failed."""
    model, length = name.split()
    tokens, decoders, notes, expected = tokens_of(model, int(length) + STEPS), {}, [], None
    for runtime, load in loaders(model).items():
        try:
            decoder = load()
            logits = generate(decoder, tokens)[0]
            expected = expected or logits
            if (error := relative_error(logits, expected)) > tolerance(model, runtime):
                raise ValueError(f"differs from {ORT} by {error:.1e} of the largest entry")
            decoders[runtime] = decoder
        except Exception as failure:
            if runtime == ORT:
                raise
            notes.append(f"{runtime} not timed: {describe(failure)}")
    prompts, steps = dict.fromkeys(decoders, math.inf), dict.fromkeys(decoders, math.inf)
    for _ in range(1 if quick else 3):
        for runtime, decoder in decoders.items():
            time.sleep(PAUSE_SECONDS)
            _, prompt, step = generate(decoder, tokens)
            prompts[runtime], steps[runtime] = min(prompts[runtime], prompt), min(steps[runtime], step)
    return prompts, steps, notes


def _against_all(name: str, costs: dict[str, float], notes: list[str]) -> Row:
    peers = {runtime: cost for runtime, cost in costs.items() if runtime not in (OURS, BY_HAND)}
    return Row(name, costs.get(OURS), peers, {BY_HAND: costs[BY_HAND]} if BY_HAND in costs else {}, notes)


def measure_stream(name: str, quick: bool) -> Row:
    _, steps, notes = _timings(name.removesuffix(" stream"), quick)
    return _against_all(name, steps, notes)


def measure_prompt(name: str, quick: bool) -> Row:
    prompts, _, notes = _timings(name.removesuffix(" prompt"), quick)
    return _against_all(name, prompts, notes)


def measure_by_hand(name: str, quick: bool) -> Row:
    _, steps, notes = _timings(name.removesuffix(" by hand"), quick)
    return Row(name, steps.get(BY_HAND), {ORT: steps[ORT]}, notes=[note for note in notes if note.startswith(BY_HAND)])


def transcription(model: str, runtime: str) -> Call:
    """Thirty seconds of features, or 64 tokens of text, then a fixed answer, so that all do the same steps."""
    load: Callable[[Path], object] = generation.our_session if runtime == OURS else generation.onnx_runtime_session
    runner, answer = EncoderDecoder(folder(model), load, by_hand=runtime != OURS), tokens_of(model, STEPS)
    if model == "t5_small":
        text = np.array([tokens_of(model, 64)])
        return partial(runner.logits, {"input_ids": text, "attention_mask": np.ones_like(text)}, [0], answer)
    features = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32) / 2
    english_without_times = [50258, 50259, 50359, 50363]
    return partial(runner.logits, {"input_features": features}, english_without_times, answer)


def measure_encoder_decoder(name: str, quick: bool) -> Row:
    schedule = Schedule(rounds=4, block_seconds=0.5).shortened(quick)
    return compare(name, partial(transcription, name, OURS), {ORT: partial(transcription, name, ORT)}, schedule)


def run_once(name: str, runtime: str) -> None:
    """The work of a row, for a process whose memory is measured."""
    model, *length = name.split()
    if length:
        generate(loaders(model)[runtime](), tokens_of(model, int(length[0]) + STEPS))
    else:
        transcription(model, runtime)()


def measure_memory(name: str, quick: bool) -> Row:
    folder(name.split()[0])  # so that no export falls into a measurement
    return compare_processes(name, "decoder_memory", name.removesuffix(" memory"), ORT, rounds=1, warm=False)


def _named(suffix: str, rows: Sequence[str] = ROWS) -> list[str]:
    return [f"{row} {suffix}" for row in rows]


BENCHMARKS = (
    command.Benchmark(
        "Decoding through a stream",
        "geometric mean ≥ 1.3×, the 4-bit file ≥ 1.5×, none below 1×",
        _named("stream"),
        measure_stream,
    ),
    command.Benchmark("Prompts", "geometric mean ≥ 1.2×", _named("prompt"), measure_prompt),
    command.Benchmark("Decoding with the cache fed back by hand", "none below 1×", _named("by hand"), measure_by_hand),
    command.Benchmark("Encoder-decoders", "≥ 1.3×", ENCODER_DECODERS, measure_encoder_decoder),
    command.Benchmark(
        "Peak memory of decoders", "≥ 0.83×", _named("memory", [*ROWS, *ENCODER_DECODERS]), measure_memory, unit="MB"
    ),
)

if __name__ == "__main__":
    command.main(__doc__, *BENCHMARKS)
