"""Chat with a language model, and print its answer as it comes.

Needs: pip install tokenizers jinja2
The folder holds model.onnx, its tokenizer and its chat template, as onnxruntime-genai's builder or optimum write them.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import opruntime

CANDIDATES = 50  # sampling chooses among this many of the likeliest tokens


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


class LanguageModel:
    """It remembers the tokens that it has read, so that a conversation's next turn reads only what is new."""

    def __init__(self, folder: Path) -> None:
        graph = opruntime.load(folder / "model.onnx")
        self.inputs = {value.name: value for value in graph.inputs}
        pasts = [name for name in self.inputs if name.startswith("past_key_values")]
        carried = {name: name.replace("past_key_values", "present") for name in pasts}

        # Only the last row of logits is asked for, so no other is computed.
        b = opruntime.Builder.from_graph(graph)
        graph = b.build(*map(b.value, carried.values()), next_logits=b.value("logits")[0, -1])
        self.stream, self.read = opruntime.Session(graph).stream(carried), []

        genai = read_json(folder / "genai_config.json").get("model")
        ends = (genai or read_json(folder / "generation_config.json"))["eos_token_id"]
        self.end_tokens, self.empty_cache = set(np.ravel(ends).tolist()), {}
        for name in pasts:
            _, heads, _, size = self.inputs[name].shape
            size = genai["decoder"]["head_size"] if genai else size
            self.empty_cache[name] = np.zeros((1, heads, 0, size), self.inputs[name].dtype)

    def logits_after(self, tokens: Sequence[int]) -> np.ndarray:
        known = len(self.read) if len(self.read) < len(tokens) and tokens[: len(self.read)] == self.read else 0
        feeds = {
            "input_ids": np.array([tokens[known:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(known, len(tokens))[None],
            **({} if known else self.empty_cache),
        }
        (logits,) = self.stream.run(["next_logits"], {name: x for name, x in feeds.items() if name in self.inputs})
        self.read = list(tokens)
        return logits

    def continuation(self, prompt: Sequence[int], temperature: float, limit: int) -> Iterator[int]:
        tokens, rng = list(prompt), np.random.default_rng()
        for _ in range(limit):
            logits = self.logits_after(tokens)
            likeliest = np.argpartition(logits, -CANDIDATES)[-CANDIDATES:]
            tokens.append(int(likeliest[np.argmax(logits[likeliest] + temperature * rng.gumbel(size=CANDIDATES))]))
            if tokens[-1] in self.end_tokens:
                return
            yield tokens[-1]


def prompt_for(folder: Path, messages: list[dict[str, str]]) -> str:
    config, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    source = file.read_text(encoding="utf-8") if file.exists() else config["chat_template"]
    template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
    special = {name: text for name, text in config.items() if name.endswith("_token") and isinstance(text, str)}
    return template.render(messages=messages, add_generation_prompt=True, **special)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question", nargs="?", help="without one, each line of standard input is a turn")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 always takes the likeliest token")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    arguments = parser.parse_args()

    model, tokenizer = LanguageModel(arguments.folder), Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    messages = []
    for question in [arguments.question] if arguments.question else sys.stdin:
        messages.append({"role": "user", "content": question.strip()})
        prompt = tokenizer.encode(prompt_for(arguments.folder, messages), add_special_tokens=False).ids
        pieces, clock, decoder = [], [], DecodeStream(skip_special_tokens=True)
        for token in model.continuation(prompt, arguments.temperature, arguments.tokens):
            pieces.append(decoder.step(tokenizer, token) or "")
            clock.append(time.perf_counter())
            print(pieces[-1], end="", flush=True)
        messages.append({"role": "assistant", "content": "".join(pieces)})
        print(flush=True)
        if len(clock) > 1:
            print(f"[{1 / np.median(np.diff(clock)):.0f} tokens a second]", file=sys.stderr)
