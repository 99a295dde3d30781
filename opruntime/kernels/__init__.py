"""The NumPy tier: threaded kernels on plain arrays, the thread pool and recycled memory. Nothing here knows a graph.

`pool`, `memory`, `blas` and `precision` are what any kernel is written with, and `geometry` and `sliding` serve the
window operators. Most other modules hold the kernels of one family of operators.
"""
