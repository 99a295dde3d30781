"""Low-rank adapters (LoRA). An adapted weight W stands for W + scale * B @ A wherever it is read.

A is [rank, inputs] and B is [outputs, rank], as PEFT has them, in the sense of the first product that reads W. The
graph alone says all of this, so a file that was saved and loaded again can still be merged.
"""

from opruntime.passes.lora.adapting import lora
from opruntime.passes.lora.merging import merge_lora

__all__ = ["lora", "merge_lora"]
