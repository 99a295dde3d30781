"""Where `ir` asks for what is written with the Builder: operators that it does not have yet, gradients, edits and
NumPy's functions.

`ir` cannot import those. The package's root plugs them in here, in a way that imports nothing and so keeps
`import opruntime` free.
"""

from collections.abc import Callable
from typing import Any

operators: list[Callable[[str | None], None]] = []
"""Each registers its operators of that name, in any domain, or given None, all of them."""

grad: Callable[..., Any]
"""What `Builder.grad` calls, with the Builder first."""

call: Callable[..., Any]
with_weights: Callable[..., Any]
"""Likewise for `Builder.call` and `Graph.with_weights`."""

numpy: Callable[[], Any]
"""Gives the module `numpy_api`."""

check_arrays: Callable[..., None] = lambda *arrays: None  # noqa: E731
"""An Error if any lies in a file that has been overwritten. The module that maps files plugs this in."""
