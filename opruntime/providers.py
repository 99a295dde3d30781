"""Where `ir` asks for operators that it does not have yet.

The records are written with the Builder, so `ir` cannot import them. The package's root plugs `ops` in here, which
imports nothing and so keeps `import opruntime` free.
"""

from collections.abc import Callable

operators: list[Callable[[str | None], None]] = []
"""Each registers its operators of that name, in any domain, or given None, all of them."""
