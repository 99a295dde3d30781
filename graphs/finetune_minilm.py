"""Give MiniLM a new head, tune it to route support messages, save it, and run the saved file in ONNX Runtime.

Needs: pip install huggingface_hub tokenizers onnxruntime
"""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opruntime

REPOSITORY, SAVED = "Xenova/all-MiniLM-L6-v2", "minilm_router.onnx"
HELD_OUT = 4  # the last sentences of each topic

# A toy set, written by a language model and model-labelled.
SENTENCES = {
    "billing": [
        "I was charged twice this month.",
        "Can you send me last year's invoices?",
        "Why did the price of my plan go up?",
        "My card was declined at checkout.",
        "I would like my money back.",
        "The discount code was not applied.",
        "There is a fee on my statement that I don't recognise.",
        "How do I switch to paying yearly?",
        "The receipt shows the wrong tax.",
        "You took more from my bank than we agreed.",
        "When is my next payment due?",
        "Please refund the unused weeks.",
    ],
    "delivery": [
        "My parcel has not arrived yet.",
        "The tracking page has not changed since Monday.",
        "Can you ship to a different address?",
        "The courier left the box in the rain.",
        "How long does express post take?",
        "Only one of the two packages came.",
        "The driver says nobody was home.",
        "My order is stuck at customs.",
        "It was dropped off at my neighbour's house.",
        "Do you send things to Iceland?",
        "The van never turned up.",
        "When will it leave your warehouse?",
    ],
    "account": [
        "I forgot my password.",
        "The login page keeps rejecting me.",
        "How do I change my username?",
        "I never got the verification code.",
        "Someone else has signed in as me.",
        "Please delete my profile.",
        "I lost the phone with my authenticator.",
        "Can I update the email address that I registered with?",
        "I am locked out after too many attempts.",
        "The reset link has expired.",
        "How do I turn on two-step sign-in?",
        "I think I have been hacked.",
    ],
}


def encode(tokenizer: Tokenizer, part: slice) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The model's feeds for that part of each topic's sentences, and their labels."""
    pairs = [(text, label) for label, texts in enumerate(SENTENCES.values()) for text in texts[part]]
    encodings = tokenizer.encode_batch([text for text, _ in pairs])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.array([getattr(each, field) for each in encodings], np.int64) for name, field in fields.items()}
    return feeds, np.array([label for _, label in pairs])


def with_head(encoder: opruntime.Graph) -> opruntime.Graph:
    """The mean of the real tokens' vectors, then a linear layer."""
    b = opruntime.Builder.from_graph(encoder)
    tokens = b.value("last_hidden_state")
    mask = b.Unsqueeze(b.Cast(b.value("attention_mask"), to=np.float32), [2])
    sentence = b.ReduceSum(tokens * mask, [1], keepdims=0) / b.ReduceSum(mask, [1], keepdims=0)
    weight = b.constant(np.zeros((tokens.shape[-1], len(SENTENCES)), np.float32), "head.weight")
    bias = b.constant(np.zeros(len(SENTENCES), np.float32), "head.bias")
    return b.build(logits=sentence @ weight + bias)


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    model = with_head(opruntime.load(hf_hub_download(REPOSITORY, "onnx/model.onnx")))

    # The exporter named the encoder's matrices onnx::MatMul_787 and so on. The embeddings stay as they are.
    tuned = ["head.*", "encoder.*", "onnx::MatMul_*"]
    trainer = opruntime.Trainer(model, "cross_entropy", tuned, opruntime.AdamW(2e-4))
    feeds, labels = encode(tokenizer, slice(None, -HELD_OUT))
    losses = trainer.fit({**feeds, "target": labels}, epochs=8, batch_size=8)
    trainer.save(SAVED)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}. The model is in {SAVED}")

    feeds, labels = encode(tokenizer, slice(-HELD_OUT, None))
    (ours,) = opruntime.Session(trainer.graph).run(None, feeds)
    (theirs,) = onnxruntime.InferenceSession(SAVED).run(None, feeds)
    print(f"ONNX Runtime routes {np.sum(theirs.argmax(1) == labels)} of {len(labels)} held-out sentences rightly.")
    print(f"Its logits differ from opruntime's by at most {np.abs(ours - theirs).max():.1e}")
