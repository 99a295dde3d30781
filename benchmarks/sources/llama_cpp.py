"""SmolLM2 in llama.cpp's format, with the same float32 weights, or with every matrix in its 4-bit blocks of 32."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models import models_folder
from benchmarks.sources.decoders import SMOLLM2, made, snapshot, tool


def _pairs_side_by_side(weights: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring columns of a head, and the original rotates its two halves."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def _write(path: Path, four_bits: bool) -> None:
    sys.path.append(tool("llama"))
    import gguf
    from safetensors.torch import load_file

    source = snapshot(SMOLLM2)
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        weights, layer = tensor.float().numpy(), name.split(".")[-2]
        if layer in heads:
            weights = _pairs_side_by_side(weights, heads[layer])
        kind = gguf.GGMLQuantizationType["Q4_0" if four_bits and weights.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(four_bits: bool) -> Path:
    name = f"smollm2_{'q4_0' if four_bits else 'f32'}.gguf"
    return made(models_folder() / name, partial(_write, four_bits=four_bits))
