"""What tells one version of the code generator from another."""

import hashlib
import importlib.util
import os


def _digest() -> str:
    """Of this package's source and llvmlite's version, without importing it. Contents count and dates do not, so a
    cache stays valid when an installation is copied, as into a container's image.
    """
    walk = os.walk(os.path.dirname(__file__))
    paths = sorted(os.path.join(folder, name) for folder, _, names in walk for name in names if name.endswith(".py"))
    if (llvmlite := importlib.util.find_spec("llvmlite")) and llvmlite.origin:
        paths.append(os.path.join(os.path.dirname(llvmlite.origin), "_version.py"))
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()


GENERATOR = _digest()
