"""Load a small ONNX model, run it, build its gradient graph, and check that against finite differences."""

from pathlib import Path

import numpy as np

import opruntime

graph = opruntime.load(Path(__file__).with_name("small_cnn.onnxtxt"))
print(f"The model:\n{graph}\n")

image = np.random.default_rng(0).random((1, 1, 6, 6), np.float32)
(features,) = opruntime.Session(graph).run(None, {"image": image})
print(f"Its output on a random image:\n{features.round(3)}\n")

backward = opruntime.grad(graph, of={"features": "seed"}, wrt=["image", "edges", "bias"])
print(f"Its gradient graph:\n{backward}\n")

(gradient,) = opruntime.Session(backward).run(["image_grad"], {"image": image, "seed": np.ones_like(features)})
print(f"The gradient of the output's sum with respect to the image:\n{gradient[0, 0]}\n")

report = opruntime.check_gradients(graph, {"image": image}, order=2)
print(f"First and second derivatives agree with finite differences:\n{report}")
