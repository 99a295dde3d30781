import re

import numpy as np
import pytest

import opruntime
from opruntime import Error, Trainer
from tests.support import assert_close, normal
from tests.training.models import arena_bytes

ROWS, WIDTH, LAYERS = 256, 32, 16
LAYER_BYTES = ROWS * 4 * WIDTH * 4


def residual_net(dropout, width=WIDTH):
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["batch", width])
    for layer in range(LAYERS):
        up, down = (
            b.constant(normal(*shape, dtype=np.float32, seed=layer) / 12, f"{layer}.{shape[0]}")
            for shape in ((width, 4 * width), (4 * width, width))
        )
        change = b.Tanh(x @ up) @ down
        x = x + (b.Dropout(change, 0.25, True) if dropout else change)
    return b.build(y=x)


@pytest.mark.parametrize(("dropout", "kernels"), [(False, "generated"), (True, "auto"), (True, "numpy")])
def test_a_budget_is_met_with_the_same_gradients(dropout, kernels):
    graph, x = residual_net(dropout), normal(ROWS, WIDTH, dtype=np.float32)
    batch, budget = {"x": x, "target": -x}, (14 if dropout else 10) * LAYER_BYTES
    free, held = (Trainer(graph, "squared_error", memory_budget=each, kernels=kernels) for each in (None, budget))
    (loss, gradients), (own_loss, own_gradients) = free.gradients(batch), held.gradients(batch)
    assert loss == own_loss
    assert_close(list(own_gradients.values()), list(gradients.values()))
    free_text, held_text = free.explain(batch), held.explain(batch)
    assert held_text.count("MatMul") > free_text.count("MatMul"), "the copies were not merged back"
    small = {"x": x[:8], "target": x[:8]}
    assert held.explain(small).count("MatMul") == free.explain(small).count("MatMul")
    if kernels == "generated":
        arenas = [arena_bytes(text) for text in (free_text, held_text)]
        assert arenas[0] > LAYERS * LAYER_BYTES > budget > arenas[1]


def test_a_budget_that_cannot_be_met_says_what_is_needed():
    x = normal(ROWS, WIDTH, dtype=np.float32)
    trainer = Trainer(residual_net(False), "squared_error", memory_budget=1000, kernels="numpy")
    with pytest.raises(Error, match=r"needs [\d,]+ bytes") as failure:
        trainer.step({"x": x, "target": x})
    least = int(re.search(r"needs (\S+)", str(failure.value))[1].replace(",", ""))
    assert Trainer(residual_net(False), "squared_error", memory_budget=least, kernels="numpy").step(
        {"x": x, "target": x}
    )


def test_packed_weights_are_not_kept_for_the_copies():
    """With few rows, the weights as the products pack them would outweigh all activations."""
    x = normal(8, WIDTH, dtype=np.float32)
    weight_bytes = 2 * LAYERS * 4 * WIDTH * WIDTH * 4
    trainer = Trainer(residual_net(False), "squared_error", memory_budget=weight_bytes / 8, kernels="generated")
    assert trainer.step({"x": x, "target": x}) > 0


def test_the_ends_of_segments_do_not_hold_large_slots():
    """At this width AVX2 packs no second weight, so a segment's small end is made just after a large slot is freed."""
    x = normal(ROWS, 16, dtype=np.float32)
    trainer = Trainer(residual_net(False, 16), "squared_error", memory_budget=4 * LAYER_BYTES, kernels="generated")
    assert trainer.step({"x": x, "target": x}) > 0
