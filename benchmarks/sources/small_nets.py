"""One small net for each common kind of model that the pretrained ones leave out. Weights are seeded, not trained."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv_block(
    inputs: int, outputs: int, kernel: int, activation: type[nn.Module], stride: int = 1, groups: int = 1
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, channels // 4, 1),
            nn.ReLU(),
            nn.Conv2d(channels // 4, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class MobileNet(nn.Module):
    """Inverted residual blocks in the manner of MobileNetV2 and V3."""

    output_names = ("logits",)
    # kernel, expanded channels, output channels, stride, squeeze-excite, activation
    BLOCKS = (
        (3, 64, 24, 2, False, nn.ReLU6),
        (3, 72, 24, 1, False, nn.ReLU6),
        (5, 72, 40, 2, True, nn.ReLU),
        (5, 120, 40, 1, True, nn.ReLU),
        (5, 120, 40, 1, True, nn.ReLU),
        (3, 240, 80, 2, False, nn.Hardswish),
        (3, 200, 80, 1, False, nn.Hardswish),
        (3, 184, 80, 1, False, nn.Hardswish),
        (3, 480, 112, 1, True, nn.Hardswish),
        (3, 672, 112, 1, True, nn.Hardswish),
        (5, 672, 160, 2, True, nn.Hardswish),
        (5, 960, 160, 1, True, nn.Hardswish),
        (5, 960, 160, 1, True, nn.Hardswish),
    )

    def __init__(self) -> None:
        super().__init__()
        channels = 16
        layers = [conv_block(3, channels, 3, nn.Hardswish, stride=2)]
        for kernel, expanded, outputs, stride, excite, activation in self.BLOCKS:
            block = Residual if stride == 1 and outputs == channels else nn.Sequential
            expand = conv_block(channels, expanded, 1, activation)
            depthwise = conv_block(expanded, expanded, kernel, activation, stride, groups=expanded)
            gate = SqueezeExcite(expanded) if excite else nn.Identity()
            layers.append(block(expand, depthwise, gate, conv_block(expanded, outputs, 1, nn.Identity)))
            channels = outputs
        self.features = nn.Sequential(*layers, conv_block(channels, 960, 1, nn.Hardswish), nn.AdaptiveAvgPool2d(1))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000))

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.features(image))


def silu_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return conv_block(inputs, outputs, kernel, nn.SiLU, stride)


class SplitStage(nn.Module):
    """Half of the channels go through residual blocks, and every intermediate result is concatenated."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        self.half_width = half = outputs // 2
        self.enter = silu_conv(inputs, outputs, 1)
        self.blocks = nn.ModuleList(Residual(silu_conv(half, half, 3), silu_conv(half, half, 3)) for _ in range(depth))
        self.leave = silu_conv((2 + depth) * half, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).split([self.half_width] * 2, dim=1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class PoolPyramid(nn.Module):
    """SPPF: three max pools in a row, concatenated."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = silu_conv(channels, channels // 2, 1)
        self.leave = silu_conv(2 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


class BoxHead(nn.Module):
    """A box in pixels and 80 class scores for each cell of a feature map."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.layers = nn.Sequential(silu_conv(channels, 64, 3), silu_conv(64, 64, 3), nn.Conv2d(64, 84, 1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
        cells = torch.stack([columns, rows], -1).reshape(1, -1, 2).float()
        raw = self.layers(x).flatten(2).transpose(1, 2).sigmoid()
        centres = (raw[..., :2] * 2 - 0.5 + cells) * self.stride
        sizes = (raw[..., 2:4] * 2) ** 2 * (4 * self.stride)
        return torch.cat([centres, sizes], -1), raw[..., 4:]


class Detector(nn.Module):
    """A backbone, a two-way feature pyramid and a decoded head, in the manner of the smallest YOLO models."""

    output_names = ("boxes", "scores")

    def __init__(self) -> None:
        super().__init__()
        stem = nn.Sequential(silu_conv(3, 16, 3, 2), silu_conv(16, 32, 3, 2), SplitStage(32, 32))
        self.to_fine = nn.Sequential(stem, silu_conv(32, 64, 3, 2), SplitStage(64, 64, 2))
        self.to_middle = nn.Sequential(silu_conv(64, 128, 3, 2), SplitStage(128, 128, 2))
        self.to_coarse = nn.Sequential(silu_conv(128, 256, 3, 2), SplitStage(256, 256), PoolPyramid(256))
        self.upsample = nn.Upsample(scale_factor=2, mode="nearest")
        self.up_middle, self.up_fine = SplitStage(384, 128), SplitStage(192, 64)
        self.shrink_fine, self.shrink_middle = silu_conv(64, 64, 3, 2), silu_conv(128, 128, 3, 2)
        self.down_middle, self.down_coarse = SplitStage(192, 128), SplitStage(384, 256)
        self.heads = nn.ModuleList([BoxHead(64, 8), BoxHead(128, 16), BoxHead(256, 32)])

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.to_fine(image)
        middle = self.to_middle(fine)
        coarse = self.to_coarse(middle)
        middle = self.up_middle(torch.cat([self.upsample(coarse), middle], 1))
        fine = self.up_fine(torch.cat([self.upsample(middle), fine], 1))
        middle = self.down_middle(torch.cat([self.shrink_fine(fine), middle], 1))
        coarse = self.down_coarse(torch.cat([self.shrink_middle(middle), coarse], 1))
        boxes, scores = zip(*(head(level) for head, level in zip(self.heads, (fine, middle, coarse))))
        return torch.cat(boxes, 1), torch.cat(scores, 1)


def dilated_stack(channels: int) -> nn.Module:
    def block(dilation: int) -> nn.Module:
        wide = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)
        return Residual(nn.LeakyReLU(0.1), wide, nn.LeakyReLU(0.1), nn.Conv1d(channels, channels, 1))

    return nn.Sequential(*(block(dilation) for dilation in (1, 3, 9, 27)))


class Audio1d(nn.Module):
    """Waveform to waveform, as codecs and denoisers are: strided encoder, dilated stacks, transposed decoder."""

    output_names = ("waveform",)

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(1, 32, 7, padding=3),
            nn.ELU(),
            nn.Conv1d(32, 64, 8, stride=4, padding=2),
            dilated_stack(64),
            nn.Conv1d(64, 128, 8, stride=4, padding=2),
            dilated_stack(128),
            nn.ConvTranspose1d(128, 64, 8, stride=4, padding=2),
            dilated_stack(64),
            nn.ConvTranspose1d(64, 32, 8, stride=4, padding=2),
            nn.ELU(),
            nn.Conv1d(32, 1, 7, padding=3),
            nn.Tanh(),
        )

    def forward(self, samples: Tensor) -> Tensor:
        return self.layers(samples)


class FrameRnn(nn.Module):
    """A streaming net, as voice detectors are: the caller feeds one frame and carries the state to the next call."""

    output_names = ("gains", "next_lstm_h", "next_lstm_c", "next_gru_h")

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv1d(64, 64, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(256, 128), nn.ReLU()
        )
        self.lstm = nn.LSTM(128, 128)
        self.gru = nn.GRU(128, 128)
        self.head = nn.Linear(128, 64)

    def forward(self, frame: Tensor, lstm_h: Tensor, lstm_c: Tensor, gru_h: Tensor) -> tuple[Tensor, ...]:
        step, (lstm_h, lstm_c) = self.lstm(self.encoder(frame).unsqueeze(0), (lstm_h, lstm_c))
        step, gru_h = self.gru(step, gru_h)
        return self.head(step.squeeze(0)).sigmoid(), lstm_h, lstm_c, gru_h


class Suppress(torch.autograd.Function):
    """The numbers of the boxes that NonMaxSuppression keeps. It is only exported, so tracing gets a stand-in."""

    @staticmethod
    def forward(context: Any, boxes: Tensor, scores: Tensor, most: int, overlap: float) -> Tensor:
        return torch.arange(most)[:, None].expand(-1, 3)

    @staticmethod
    def symbolic(g: Any, boxes: Any, scores: Any, most: int, overlap: float) -> Any:
        limits = (g.op("Constant", value_t=torch.tensor([limit])) for limit in (most, overlap))
        return g.op("NonMaxSuppression", boxes, scores, *limits)


class Align(torch.autograd.Function):
    """RoiAlign to 7 by 7 from a stride of 16, likewise."""

    @staticmethod
    def forward(context: Any, features: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
        return features.new_zeros(len(boxes), features.shape[1], 7, 7)

    @staticmethod
    def symbolic(g: Any, features: Any, boxes: Any, images: Any) -> Any:
        sizes = {"output_height_i": 7, "output_width_i": 7, "sampling_ratio_i": 2, "spatial_scale_f": 1 / 16}
        return g.op("RoiAlign", features, boxes, images, **sizes)


class TwoStageDetector(nn.Module):
    """In the manner of Faster R-CNN: proposals from anchors, and a box head on as many as survive."""

    output_names = ("boxes", "scores")
    SIDES = (32.0, 64.0, 128.0)

    def __init__(self, width: int = 128, classes: int = 21) -> None:
        super().__init__()
        steps = ((3, 16), (16, 32), (32, 64), (64, width))
        self.backbone = nn.Sequential(*(conv_block(*step, 3, nn.ReLU, stride=2) for step in steps))
        self.proposals = nn.Sequential(conv_block(width, width, 3, nn.ReLU), nn.Conv2d(width, 5 * len(self.SIDES), 1))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(49 * width, 512), nn.ReLU(), nn.Linear(512, 4 + classes))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(image)
        if not torch.jit.is_tracing():  # only the statistics of the convolutions are being taken
            return features, self.proposals(features)
        raw = self.proposals(features)[0].permute(1, 2, 0).reshape(*features.shape[2:], len(self.SIDES), 5)
        down, across = torch.meshgrid(*(16.0 * torch.arange(size) + 8 for size in features.shape[2:]), indexing="ij")
        sides = torch.tensor(self.SIDES)[:, None]
        centres = torch.stack([across, down], -1)[:, :, None] + 0.2 * sides * raw[..., :2]
        halves = 0.5 * sides * torch.exp(0.3 * raw[..., 2:4])
        scores, best = raw[..., 4].flatten().topk(1000)
        boxes = torch.cat([centres - halves, centres + halves], -1).reshape(-1, 4)[best].clamp(min=0)
        kept = Suppress.apply(boxes[None], scores.sigmoid()[None, None], 300, 0.7)
        boxes = boxes[kept[:, 2]]
        found = self.head(Align.apply(features, boxes, kept[:, 0]))
        return boxes + found[:, :4], found[:, 4:].softmax(-1)


class DeformableAttention(nn.Module):
    """An encoder layer in the manner of Deformable DETR: each cell of three maps samples a few places in each."""

    output_names = ("encoded",)
    SIDES, HEADS, POINTS = (40, 20, 10), 8, 4

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        samples = self.HEADS * len(self.SIDES) * self.POINTS
        self.values, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.offsets, self.weights, self.norm = (
            nn.Linear(width, 2 * samples),
            nn.Linear(width, samples),
            nn.LayerNorm(width),
        )
        lines = [(torch.arange(side) + 0.5) / side * 2 - 1 for side in self.SIDES]
        self.centres = torch.cat([torch.cartesian_prod(line, line).flip(1) for line in lines])

    def forward(self, cells: Tensor) -> Tensor:
        batch, count, width = cells.shape
        maps = self.values(cells).split([side * side for side in self.SIDES], 1)
        offsets = self.offsets(cells).view(batch, count, self.HEADS, len(self.SIDES), self.POINTS, 2)
        places = self.centres[:, None, None, None] + 0.2 * offsets
        weights = self.weights(cells).view(batch, count, self.HEADS, -1).softmax(-1)
        sampled = [
            functional.grid_sample(
                each.transpose(1, 2).reshape(batch * self.HEADS, -1, side, side),
                places[:, :, :, level].transpose(1, 2).flatten(0, 1),
                align_corners=False,
            )
            for level, (each, side) in enumerate(zip(maps, self.SIDES))
        ]
        weights = weights.transpose(1, 2).reshape(batch * self.HEADS, 1, count, -1)
        mixed = (torch.stack(sampled, -2).flatten(-2) * weights).sum(-1).view(batch, width, count)
        return self.norm(cells + self.output(mixed.transpose(1, 2)))


NETS: dict[str, type[nn.Module]] = {
    "mobilenet": MobileNet,
    "detector": Detector,
    "audio1d": Audio1d,
    "frame_rnn": FrameRnn,
    "two_stage_detector": TwoStageDetector,
    "deformable_attention": DeformableAttention,
}


def seeded(name: str) -> nn.Module:
    torch.manual_seed(0)
    net = NETS[name]()
    norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]
    if norms:
        # Take the statistics from one batch. With the default ones the input fades away, and only biases are compared.
        for norm in norms:
            norm.momentum = 1.0
            nn.init.uniform_(norm.weight, 0.4, 0.8)
            nn.init.normal_(norm.bias, 0, 0.5)
        with torch.no_grad():
            net(torch.randn(2, 3, 224, 224))
    return net.eval()
