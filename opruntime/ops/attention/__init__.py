"""Attention in its several forms, and rotary position embeddings."""
