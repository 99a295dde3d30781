"""ONNX Runtime's own operators, written in ordinary ones on import. This loads only for a file that needs it."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
