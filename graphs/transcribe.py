"""Write down the speech in a WAV file, with Whisper.

Needs: pip install tokenizers
The folder is an export by optimum: python -m optimum.exporters.onnx -m openai/whisper-tiny FOLDER
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly
from tokenizers import Tokenizer

import opruntime

RATE, WINDOW, HOP = 16_000, 400, 160
CHUNK = 30 * RATE  # samples that the model hears at once


def read_audio(path: Path) -> np.ndarray:
    """One channel at the model's rate, from -1 to 1."""
    rate, samples = wavfile.read(path)
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)
        samples = np.interp(samples, [limits.min, limits.max + 1], [-1, 1])
    return resample_poly(samples.mean(axis=1) if samples.ndim > 1 else samples, RATE, rate)


def mel_filters(bands: int) -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels, and logarithmic above."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / growth, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))
    frequencies = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(frequencies, own, [0, 2 / (own[2] - own[0]), 0]) for own in corners])


def log_mel_features(samples: np.ndarray, bands: int) -> np.ndarray:
    padded = np.pad(np.pad(samples, (0, CHUNK - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters(bands) @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)[None]


class Whisper:
    def __init__(self, folder: Path) -> None:
        self.bands = json.loads((folder / "preprocessor_config.json").read_text(encoding="utf-8"))["feature_size"]
        self.config = json.loads((folder / "generation_config.json").read_text(encoding="utf-8"))
        self.encoder = opruntime.Session(opruntime.load(folder / "encoder_model.onnx"))
        graph = opruntime.load(folder / "decoder_model_merged.onnx")
        self.decoder = opruntime.Session(graph)
        pasts = {value.name: value for value in graph.inputs if value.name.startswith("past_key_values")}
        self.empty = {name: np.zeros((1, x.shape[1], 0, x.shape[3]), x.dtype) for name, x in pasts.items()}
        presents = {name: name.replace("past_key_values", "present") for name in pasts}
        self.growing = {name: present for name, present in presents.items() if ".decoder." in name}
        self.fixed = {name: present for name, present in presents.items() if ".encoder." in name}

    def tokens(self, samples: np.ndarray, language: str | None) -> list[int]:
        config, stream = self.config, self.decoder.stream(self.growing)
        (encoding,) = self.encoder.run(None, {"input_features": log_mel_features(samples, self.bands)})

        # The first step also turns the encoding into keys and values, which every later step reads.
        feeds = {"encoder_hidden_states": encoding, "use_cache_branch": np.array([False])}
        start = {"input_ids": np.array([[config["decoder_start_token_id"]]])}
        logits, *encoded = stream.run(["logits", *self.fixed.values()], feeds | start | self.empty)
        feeds |= dict(zip(self.fixed, encoded), use_cache_branch=np.array([True]))

        prompt = [config["no_timestamps_token_id"]]
        if languages := config.get("lang_to_id"):
            heard = max(languages.values(), key=logits[0, -1].__getitem__)
            prompt[:0] = languages[f"<|{language}|>"] if language else heard, config["task_to_id"]["transcribe"]
        tokens = list(prompt)
        for position in range(config["max_length"] - 1):
            (logits,) = stream.run(["logits"], feeds | {"input_ids": np.array([[tokens[position]]])})
            if position + 1 == len(tokens):
                scores = logits[0, -1, : config["eos_token_id"] + 1]
                banned = config["suppress_tokens"] + (config["begin_suppress_tokens"] if tokens == prompt else [])
                scores[[token for token in banned if token < len(scores)]] = -np.inf
                if (token := int(scores.argmax())) == config["eos_token_id"]:
                    break
                tokens.append(token)
        return tokens[len(prompt) :]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("audio", type=Path)
    parser.add_argument("--language", help="such as en; by default the model tells")
    arguments = parser.parse_args()

    model, tokenizer = Whisper(arguments.folder), Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    audio = read_audio(arguments.audio)
    for first in range(0, len(audio), CHUNK):
        print(tokenizer.decode(model.tokens(audio[first : first + CHUNK], arguments.language)).strip(), flush=True)
