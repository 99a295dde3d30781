"""One record for each operator, in a package for each family. Importing a module registers its operators.

`common` holds what the families share, and `custom` makes a record of a user's function.
"""

import functools
import importlib


def provide(name: str | None) -> None:
    """Import the modules that register this name. An unknown name, or None, imports them all."""
    from opruntime.ops.index import MODULES

    if name not in MODULES:
        _import_all()
        return
    for module in MODULES[name]:
        importlib.import_module(f"{__name__}.{module}")


@functools.cache
def _import_all() -> None:
    import pkgutil

    from opruntime.ir import collector

    with collector.paused():
        for module in pkgutil.walk_packages(__path__, f"{__name__}."):
            importlib.import_module(module.name)
