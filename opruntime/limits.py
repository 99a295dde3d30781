"""What a model may ask for. Assign to a name here to change it: `opruntime.limits.tensor_bytes = 2**36`."""

tensor_bytes: int = 2**34
"""The largest single tensor."""

nesting_depth: int = 30
"""How deeply subgraphs and function calls may nest."""

expanded_nodes: int = 1_000_000
"""The most nodes that a model's function calls may expand to."""

folded_bytes: int = 2**30
"""How much constant folding may add to a model. Past it, nodes are left to compute on each run."""

cache_bytes: int = 2**30
"""How much the cache of kernels and plans may hold on disk. Past it, the entries that were used longest ago go."""
