"""Draw which pixels of a photograph ResNet-50's answer depends on, from the ONNX file alone.

Needs: pip install 'opruntime[image]' scikit-learn
Without a model path, microsoft/resnet-50 is fetched and exported once, which needs: pip install 'opruntime[bench]'
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

import opruntime

SIZE = 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # ImageNet's
NOISY_COPIES = 16


def cached_resnet50() -> Path:
    path = Path.home() / ".cache" / "opruntime-models" / "saliency-resnet50.onnx"
    if not path.exists():
        import torch
        from transformers import ResNetForImageClassification

        model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
        exported = torch.onnx.export(model, (torch.zeros(1, 3, SIZE, SIZE),), output_names=["logits"], verbose=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        opruntime.save(opruntime.load(exported.model_proto), path)
    return path


def photograph(path: Path | None) -> np.ndarray:
    """The middle square, as RGB from 0 to 1."""
    if path is None:
        from sklearn.datasets import load_sample_image

        image = Image.fromarray(load_sample_image("china.jpg"))
    else:
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    return np.asarray(ImageOps.fit(image, (SIZE, SIZE)), np.float32) / 255


def saliency(graph: opruntime.Graph, photo: np.ndarray) -> tuple[int, np.ndarray]:
    """The top class, and the size of its score's gradient at each pixel."""
    pixels, scores = graph.inputs[0].name, graph.outputs[0].name
    session = opruntime.Session(opruntime.grad(graph, of={scores: "seed"}, wrt=pixels))
    x = ((photo - MEAN) / DEVIATION).transpose(2, 0, 1)[None]
    (logits,) = session.run([scores], {pixels: x})
    seed = (logits == logits.max()).astype(np.float32)

    # One gradient is speckled. The sum over noisy copies of the image shows the shapes.
    rng, total = np.random.default_rng(0), np.zeros((SIZE, SIZE))
    for _ in range(NOISY_COPIES):
        _, gradient = session.run(None, {pixels: x + 0.2 * rng.standard_normal(x.shape, np.float32), "seed": seed})
        total += np.abs(gradient[0]).max(axis=0)
    return int(logits.argmax()), total


def side_by_side(photo: np.ndarray, heat: np.ndarray) -> Image.Image:
    """The photograph, the map, and the photograph lit by the map."""
    heat = gaussian_filter(heat, 2)
    heat = np.interp(heat, np.percentile(heat, [5, 99.5]), [0, 1])[..., None]
    glow = np.clip(3 * heat - [0, 1, 2], 0, 1)  # black, red, yellow, white
    return Image.fromarray((255 * np.hstack([photo, glow, photo * heat])).astype(np.uint8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, help="an ImageNet classifier that takes [1, 3, 224, 224]")
    parser.add_argument("--image", type=Path, help="by default, scikit-learn's china.jpg")
    parser.add_argument("--output", type=Path, default=Path("saliency.png"))
    arguments = parser.parse_args()

    photo = photograph(arguments.image)
    label, heat = saliency(opruntime.load(arguments.model or cached_resnet50()), photo)
    side_by_side(photo, heat).save(arguments.output)
    print(f"The top ImageNet class is {label}. Its saliency map is in {arguments.output}")
