"""Tuning a graph's weights. docs/training.md describes it."""

from opruntime.training.losses import CrossEntropy
from opruntime.training.optimizers import SGD, AdamW
from opruntime.training.trainer import Trainer

__all__ = ["SGD", "AdamW", "CrossEntropy", "Trainer"]
