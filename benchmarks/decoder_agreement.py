"""Check the models that step with a cache against ONNX Runtime: logits, and for the 4-bit file, perplexity."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from benchmarks import checks
from benchmarks.decoders import BY_HAND, ENCODER_DECODERS, LANGUAGE_MODELS, loaders, tokens_of, transcription
from benchmarks.results import OURS
from benchmarks.runtimes import ORT
from benchmarks.timing import relative_error

LOGITS_TOLERANCE, PERPLEXITY_TOLERANCE = 1e-3, 0.01
LENGTH, PROMPT = 200, 100


def perplexity(logits: np.ndarray, tokens: Sequence[int]) -> float:
    """Row i predicts token i + 1."""
    return float(np.exp(-log_softmax(logits[:-1], axis=1)[np.arange(len(tokens) - 1), tokens[1:]].mean()))


def logits_of(model: str, runtime: str, tokens: Sequence[int]) -> np.ndarray:
    """The prompt's rows that the runtime gives, then a row for each later token."""
    decoder = loaders(model)[runtime]()
    return np.vstack([decoder.all_logits(tokens[:PROMPT]), *map(decoder.step, tokens[PROMPT:])])


def check(model: str) -> tuple[bool, str]:
    if model in ENCODER_DECODERS:
        error = relative_error(transcription(model, OURS)(), transcription(model, ORT)())
        return error <= LOGITS_TOLERANCE, f"error {error:.1e} (limit {LOGITS_TOLERANCE:.0e})"
    tokens = tokens_of(model, LENGTH)
    expected, by_hand, streamed = (logits_of(model, runtime, tokens) for runtime in (ORT, BY_HAND, OURS))
    if "int4" not in model:
        error = relative_error([by_hand, streamed], [expected, expected[PROMPT - 1 :]])
        return error <= LOGITS_TOLERANCE, f"error {error:.1e} (limit {LOGITS_TOLERANCE:.0e})"
    streamed = np.vstack([by_hand[: PROMPT - 1], streamed])
    theirs, *ours = (perplexity(logits, tokens) for logits in (expected, by_hand, streamed))
    return all(abs(value / theirs - 1) <= PERPLEXITY_TOLERANCE for value in ours), (
        f"perplexity {ours[0]:.3f} by hand and {ours[1]:.3f} through a stream, and {theirs:.3f} in {ORT}"
    )


if __name__ == "__main__":
    checks.main(__doc__, (*LANGUAGE_MODELS, *ENCODER_DECODERS), check)
