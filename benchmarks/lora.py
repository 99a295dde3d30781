"""A whole LoRA step on SmolLM2 at 128 tokens, with AdamW, against PyTorch with PEFT in float32."""

import numpy as np

from benchmarks import command, runtimes
from benchmarks.fresh_process import compare_processes
from benchmarks.results import Row
from benchmarks.sources import decoders
from benchmarks.timing import Call, Schedule, compare

SCHEDULE = Schedule(rounds=3, block_seconds=1.5)
TOKENS, RANK = 128, 8
# The layers that the files and PyTorch's model hold alike: one exporter joins the queries, keys and values.
LAYERS = ["o_proj", "gate_proj", "up_proj", "down_proj"]
CHECKED = "layers.0.mlp.down_proj"
"""Its gradient has been through every layer. Both sides get the same A there, and B is zero everywhere."""
TEXT = np.random.default_rng(0).integers(0, 49152, (1, TOKENS + 1))
DOWN = np.random.default_rng(0).uniform(-0.02, 0.02, (RANK, 1536)).astype(np.float32)


def our_step(name: str) -> Call:
    """The learning rate is 0 on both sides, which saves no work and makes every step give the same."""
    import opruntime

    base = opruntime.load(decoders.folder(name) / "model.onnx")
    graph = opruntime.lora(base, [f"*{layer}*" for layer in LAYERS], RANK)
    down = next(weight for weight, array in graph.weights.items() if "lora_A" in weight and array.shape == DOWN.shape)
    graph, optimizer = graph.with_weights({down: DOWN}), opruntime.AdamW(0)
    trainer = opruntime.Trainer(graph, "cross_entropy", "*lora*", optimizer, output="logits", threads=runtimes.THREADS)
    batch = {"input_ids": TEXT[:, :-1], "attention_mask": np.ones((1, TOKENS), np.int64), "target": TEXT[:, 1:]}
    if "position_ids" in graph.values:
        batch["position_ids"] = np.arange(TOKENS)[None]
    gradient = trainer.gradients(batch)[1][down.replace("lora_A", "lora_B")]
    return lambda: [np.array(trainer.step(batch), np.float32), gradient]


def peft_step() -> Call:
    torch = runtimes.pytorch()
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(decoders.snapshot(decoders.SMOLLM2), dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=LAYERS))
    checked = model.get_submodule(f"base_model.model.model.{CHECKED}")
    checked.lora_A.default.weight.data = torch.from_numpy(DOWN.copy())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0)
    text = torch.from_numpy(TEXT)

    def step() -> list[np.ndarray]:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(text[:, :-1], use_cache=False).logits[0], text[0, 1:])
        loss.backward()
        optimizer.step()
        return [loss.detach().numpy(), checked.lora_B.default.weight.grad.numpy()]

    return step


def measure_time(name: str, quick: bool) -> Row:
    model = name.removesuffix(" LoRA")
    limits = {"4-bit file": our_step("smollm2_int4")} if model == "smollm2_fp32" else {}
    peers = {runtimes.PYTORCH: peft_step}
    return compare(name, lambda: our_step(model), peers, SCHEDULE.shortened(quick), limits=limits)


def measure_memory(name: str, quick: bool) -> Row:
    """An empty cache counts the planner's and the compiler's memory too."""
    model = name.removesuffix(" LoRA memory")
    decoders.folder(model)
    return compare_processes(name, "lora_memory", model, runtimes.PYTORCH, rounds=1, warm=False)


BENCHMARKS = [
    command.Benchmark("A LoRA step", "≥ 1.5×", ["smollm2_fp32 LoRA", "smollm2_standard LoRA"], measure_time),
    command.Benchmark("Peak memory of LoRA", "≥ 2×", ["smollm2_int4 LoRA memory"], measure_memory, unit="MB"),
]

if __name__ == "__main__":
    command.main(__doc__, *BENCHMARKS)
