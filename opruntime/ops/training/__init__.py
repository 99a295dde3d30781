"""Losses, optimizers, and operators that steer gradients or sum them over ranks."""
