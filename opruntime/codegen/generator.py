"""What tells one version of the code generator from another: its source and llvmlite's version, found unimported."""

import os

from opruntime import cache

_LLVMLITE = cache.package_folders("llvmlite")
GENERATOR = cache.source_digest(os.path.dirname(__file__), *(os.path.join(at, "_version.py") for at in _LLVMLITE))
