"""From a run of graph nodes to launches of generated kernels.

Tensors are strided views of buffers, so Transpose, Reshape, Slice and Expand cost nothing and layout needs no pass of
its own: a convolution writes channels last, and what follows keeps that order until an output asks for another.
Elementwise nodes and reductions become expressions, which join the fusion of the launch that made their input.

`region` is the way in. It calls each operator's rule in `rules`, through the `context` that joins the `values`, the
`buffers` and the `drafting` of launches. `launchers` has what several rules share for one kind of kernel.
"""

import importlib
import pkgutil

from opruntime.lowering import rules

for _module in pkgutil.iter_modules(rules.__path__, f"{rules.__name__}."):
    importlib.import_module(_module.name)
