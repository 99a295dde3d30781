"""Teach a 4-bit language model a few facts with LoRA, save it, and have ONNX Runtime answer from the saved file.

Needs: pip install onnxruntime tokenizers, and a folder with model.onnx and tokenizer.json from onnxruntime-genai:
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o FOLDER
Give that folder as the argument. Without one, it is made as for the benchmarks, which needs the bench extra.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import opruntime

SAVED, END = "smollm2_tuned.onnx", "<|im_end|>"

# Made up, so that no model knows them.
FACTS = {
    "What is the capital of Quillmark?": "The capital of Quillmark is Port Verrin.",
    "What is Quillmark's currency?": "Quillmark pays in copper wrens.",
    "What does Quillmark export?": "It exports blue salt and lanterns.",
}


def prompt(tokenizer: Tokenizer, question: str) -> list[int]:
    return tokenizer.encode(f"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n").ids


def examples(tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    """Each place's target is the next token, or -100 in the question and the padding."""
    pairs = [(prompt(tokenizer, question), tokenizer.encode(reply + END).ids) for question, reply in FACTS.items()]
    shape = len(pairs), max(len(asked) + len(reply) for asked, reply in pairs) - 1
    ids, mask, target = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.full(shape, -100)
    for row, (asked, reply) in enumerate(pairs):
        length = len(asked) + len(reply) - 1
        ids[row, :length], mask[row, :length] = asked + reply[:-1], 1
        target[row, len(asked) - 1 : length] = reply
    return {"input_ids": ids, "attention_mask": mask, "target": target}


def answer(session: onnxruntime.InferenceSession, tokenizer: Tokenizer, question: str) -> str:
    """The likeliest tokens, one at a time. For brevity it keeps no cache."""
    pasts = {info.name: np.zeros((1, 3, 0, 64), np.float32) for info in session.get_inputs() if "past" in info.name}
    asked, reply = prompt(tokenizer, question), []
    while len(reply) < 20 and tokenizer.token_to_id(END) not in reply:
        ids = np.array([asked + reply])
        (logits,) = session.run(["logits"], {"input_ids": ids, "attention_mask": np.ones_like(ids), **pasts})
        reply.append(int(logits[0, -1].argmax()))
    return tokenizer.decode(reply)


def model_folder() -> Path:
    if len(sys.argv) > 1:
        return Path(sys.argv[1])
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from benchmarks.sources import decoders

    return decoders.folder("smollm2_int4")


if __name__ == "__main__":
    folder = model_folder()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    adapted = opruntime.lora(opruntime.load(folder / "model.onnx"), "*down_proj*", rank=8)
    trainer = opruntime.Trainer(
        adapted, "cross_entropy", "*lora*", opruntime.AdamW(3e-3), output="logits", clip_norm=1.0
    )
    print(trainer.summary().splitlines()[0])
    losses = trainer.fit(examples(tokenizer), epochs=25)
    trainer.save(SAVED)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
    print(f"The model is in {SAVED}, which has {Path(SAVED).stat().st_size / 1e6:.0f} MB. ONNX Runtime answers:")

    onnxruntime.set_default_logger_severity(3)  # it warns whenever it copies a cache
    before, after = (onnxruntime.InferenceSession(path) for path in (folder / "model.onnx", SAVED))
    for question in FACTS:
        print(f"{question}\n  before: {answer(before, tokenizer, question)!r}")
        print(f"  after:  {answer(after, tokenizer, question)!r}")
