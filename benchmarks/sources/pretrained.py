"""Pretrained models from the Hugging Face hub, as PyTorch modules from tensors to one tensor."""

from collections.abc import Callable

import torch
from torch import nn


class FirstOutput(nn.Module):
    """A transformers model with positional inputs and only its main output."""

    def __init__(self, model: nn.Module, input_names: list[str], output_name: str) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.output_names = [output_name]

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, inputs)))[0]


def resnet50() -> nn.Module:
    """BatchNorm is folded, as an exporter would fold it, so that PyTorch and the ONNX file hold the same weights."""
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    for layer in list(model.modules()):
        if hasattr(layer, "normalization"):
            layer.convolution = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
            layer.normalization = nn.Identity()
    return FirstOutput(model, ["pixel_values"], "logits")


def vit() -> nn.Module:
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return FirstOutput(model, ["pixel_values"], "logits")


def distilgpt2() -> nn.Module:
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)
    return FirstOutput(model, ["input_ids"], "logits")


def whisper() -> nn.Module:
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return FirstOutput(encoder, ["input_features"], "last_hidden_state")


def minilm() -> nn.Module:
    from transformers import BertModel

    model = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    return FirstOutput(model, ["input_ids", "attention_mask", "token_type_ids"], "last_hidden_state")


LOADERS: dict[str, Callable[[], nn.Module]] = {
    loader.__name__: loader for loader in (resnet50, vit, distilgpt2, whisper, minilm)
}
