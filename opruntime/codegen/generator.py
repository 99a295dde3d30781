"""What tells one version of the code generator from another: its source and llvmlite's version, found unimported."""

import importlib.util
import os

from opruntime import cache

_LLVMLITE = getattr(importlib.util.find_spec("llvmlite"), "submodule_search_locations", ())
GENERATOR = cache.source_digest(os.path.dirname(__file__), *(os.path.join(at, "_version.py") for at in _LLVMLITE))
