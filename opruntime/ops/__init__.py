"""One record for each operator, in a package for each family. Importing this package registers them all.

`common` holds what the families share, and `custom` makes a record of a user's function.
"""

import importlib
import pkgutil

from opruntime.ir import collector

with collector.paused():
    for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(_module.name)
