"""`opruntime compile`."""

import opruntime
from opruntime import cache
from opruntime.cli import options, terminal
from opruntime.errors import Error


def compile(
    model: options.Model,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    init: options.Init = None,
    kernels: options.Kernels = options.Tier.auto,
) -> None:
    """Fill the cache with a model's plans and kernels, so that later processes start sooner."""
    if not cache.write("probe", b"", "plans"):
        raise Error(f"the cache in {cache.root()!r} cannot be written; set OPRUNTIME_CACHE_DIR to a folder of your own")
    graph = options.load_graph(model, init, None)
    with terminal.working("Compiling"):
        session = opruntime.Session(graph, threads=2, kernels=kernels.value)  # several threads need a little more code
        session.explain()  # which plans the subgraphs too
    try:  # some plans wait for a run to show the sizes
        session.run(None, options.get_feeds(graph, inputs, dims, seed=0))
    except Error as error:
        if inputs or dims:
            raise
        terminal.say(f"Plans that need a run were left out; give --input or --dim for them. The run failed: {error}")
    terminal.say(f"Compiled into {cache.root()}")
