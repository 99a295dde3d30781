"""The NumPy tier: threaded kernels on plain arrays, the thread pool and recycled memory. Nothing here knows a graph."""
