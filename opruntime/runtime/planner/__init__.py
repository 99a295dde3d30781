"""From a graph to a plan. Nothing here runs one.

Both planners start by `simplifying`. The `reference` plan then runs each node's NumPy kernel. The `optimised` one cuts
the graph into `stages` and lowers them, and `assembly` turns the result into steps: each region through `regions`,
which lays out its `arena`.
"""
