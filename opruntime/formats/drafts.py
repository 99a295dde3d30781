"""The hidden files of a write that is under way, and clearing those of a writer that was killed.

A writer first makes `.<token>.<key>.lock` and holds it, which the system ends for it however it dies. It writes to
`.<token>.partial`. The key stands for the name that it will replace, which may be too long to be part of another.
"""

import contextlib
import os
import platform
import re
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_FILE = re.compile(r"\.(?P<token>[0-9a-f]{16})\.(?:partial|(?P<key>[0-9a-f]{8})\.lock)")
_ABANDONED_SECONDS = 3600


def key(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def draft_path(folder: Path, token: str) -> Path:
    return folder / f".{token}.partial"


@contextlib.contextmanager
def writer(path: Path) -> Iterator[str]:
    """A token that is among `writers(path)` for the length of the block."""
    _clear_leftovers(path.parent)
    while True:
        token = key(platform.node()) + os.urandom(4).hex()
        lock = path.parent / f".{token}.{key(path.name)}.lock"
        try:
            with lock.open("xb") as held:
                _hold(held)
                if lock.exists():  # until it was held, another writer could take it for a leftover
                    yield token
                    return
        finally:
            _remove(draft_path(path.parent, token))
            _remove(lock)


def writers(path: Path) -> set[str]:
    """The tokens of those who may yet replace the file."""
    _clear_leftovers(path.parent)
    wanted = key(path.name)
    return {
        match["token"] for match in map(_FILE.fullmatch, os.listdir(path.parent)) if match and match["key"] == wanted
    }


def _hold(lock: BinaryIO) -> None:
    """On Windows, to have a file open is to keep others from removing it."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # then nobody else can lock it either, and it is left alone
            fcntl.flock(lock, fcntl.LOCK_EX)


def _clear_leftovers(folder: Path) -> None:
    by_token: dict[str, list[Path]] = {}
    with contextlib.suppress(OSError):  # a folder may let us write and not list
        for match in filter(None, map(_FILE.fullmatch, os.listdir(folder))):
            by_token.setdefault(match["token"], []).append(folder / match[0])
    for token, paths in by_token.items():
        lock = next((path for path in paths if path.suffix == ".lock"), None)
        with contextlib.suppress(OSError):
            # A shared folder may not show us another machine's locks, so its files must also have lain still.
            is_certain = lock is not None and token.startswith(key(platform.node()))
            if is_certain or all(time.time() - path.stat().st_mtime > _ABANDONED_SECONDS for path in paths):
                if lock is not None:
                    _remove_unless_held(lock)
                draft_path(folder, token).unlink()


def _remove_unless_held(lock: Path) -> None:
    if sys.platform == "win32":
        lock.unlink()
    else:
        with lock.open("rb") as probe:
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
            lock.unlink()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError, ValueError):
        path.unlink()
