"""Kernels and plans on disk. The cache only ever saves time: whatever is wrong with an entry, it is made again."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from typing import Literal

from opruntime import limits

Kind = Literal["kernels", "plans"]

KEEPS_PLANS = True
"""Whether graphs and plans are cached, besides kernels. Tests that change how they are made switch this off."""

_DIGEST_BYTES = hashlib.sha256().digest_size
_DEPENDENCIES = ("numpy", "onnx", "ml_dtypes")
_FRESH_SECONDS = 3600  # an entry's time of last use is kept to this precision, so that most reads write nothing
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file system
_BLOCK = 4096  # what the smallest file takes on a disk
_SLACK = 16  # the cache is measured after about this share of its limit has been written


def read(key: str, kind: Kind = "kernels") -> bytes | None:
    with contextlib.suppress(OSError), open(os.path.join(_trusted(_folder(kind)), key), "rb") as file:
        digest, entry = file.read(_DIGEST_BYTES), file.read()
        if digest == _digest(key, entry):
            if time.time() - os.fstat(file.fileno()).st_mtime > _FRESH_SECONDS:
                with contextlib.suppress(OSError):  # the cache may be read-only
                    os.utime(file.name)
            return entry
    return None


def write(key: str, entry: bytes, kind: Kind = "kernels") -> bool:
    """Say whether it was stored. Other processes see the whole entry or none of it."""
    folder, digest, size = _folder(kind), _digest(key, entry), max(len(entry), _BLOCK)
    if size > limits.cache_bytes // 4:
        return False
    draft = os.path.join(folder, f"draft{os.urandom(8).hex()}")
    try:
        os.makedirs(root(), 0o700, exist_ok=True)
        os.makedirs(folder, 0o700, exist_ok=True)
        _trusted(folder)
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.writelines((digest, entry))
        os.replace(draft, os.path.join(folder, key))
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    # Processes keep no common count, so the digest draws lots for which writes measure the cache.
    if int.from_bytes(digest) % (limits.cache_bytes // _SLACK) < size:
        _trim()
    return True


@functools.cache
def version() -> str:
    """What tells this version of the package, and of what it stands on, from every other. It imports none of them."""
    homes = {os.path.dirname(home) for name in _DEPENDENCIES for home in package_folders(name)}
    prefixes = tuple(f"{name}-" for name in _DEPENDENCIES)
    installed = sorted(name for home in homes for name in os.listdir(home) if name.startswith(prefixes))
    return f"{_own_digest()} {sys.version_info} {installed}"


def package_folders(name: str) -> list[str]:
    return list(getattr(importlib.util.find_spec(name), "submodule_search_locations", ()))


def source_digest(folder: str, *more: str) -> str:
    """Contents count and dates do not, so a cache stays valid when an installation is copied, as into an image."""
    digest = hashlib.sha256()
    for path in (*_sources(folder), *more):
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()


def _own_digest() -> str:
    """The package's `source_digest`. Asking for its files' times is several times quicker than reading them."""
    folder, began = os.path.dirname(__file__), time.time_ns()
    files = [(status.st_ctime_ns, status.st_mtime_ns, status.st_ino) for status in map(os.stat, _sources(folder))]
    key = "s" + hashlib.sha256(repr((folder, files)).encode()).hexdigest()
    if (stored := read(key, "plans")) is not None:
        return stored.decode()
    digest = source_digest(folder)
    if os.name == "posix" and files and 0 < max(files)[0] < began - _CLOCK_TICK_NS:  # so that any change shows
        write(key, digest.encode(), "plans")
    return digest


def _sources(folder: str) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        if name.endswith(".py") and name[0] != ".":  # an editor's lock may be a link to nothing
            yield f"{folder}{os.sep}{name}"
        elif name.isidentifier() and name != "__pycache__" and os.path.isdir(inner := f"{folder}{os.sep}{name}"):
            yield from _sources(inner)


def root() -> str:
    home = os.path.expanduser("~")  # which stays "~" for a user who has none
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.join(os.devnull if home == "~" else home, ".cache")
    return os.environ.get("OPRUNTIME_CACHE_DIR") or os.path.join(caches, "opruntime")


def _folder(kind: Kind) -> str:
    return os.path.join(root(), kind)


def _digest(key: str, entry: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(entry)
    return digest.digest()


def _trusted(folder: str) -> str:
    """Entries hold code that this process will run, so only its user or root may be able to write them."""
    status = os.stat(folder)
    if hasattr(os, "geteuid") and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022):
        raise PermissionError(folder)
    return folder


def _trim() -> None:
    """Remove the entries that were used longest ago, leaving room for what is written before the next time."""
    entries = []
    for kind in ("kernels", "plans"):
        with contextlib.suppress(OSError):
            for entry in os.scandir(_trusted(_folder(kind))):
                with contextlib.suppress(OSError):
                    entries.append((entry.stat().st_mtime, max(entry.stat().st_size, _BLOCK), entry.path))
    room = limits.cache_bytes - 4 * limits.cache_bytes // _SLACK
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
