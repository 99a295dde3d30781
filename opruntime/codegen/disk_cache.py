"""Compiled kernels on disk. The cache only ever saves time: whatever is wrong with it, the kernel is compiled again."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError, RuntimeError):
        stored = (_folder() / key).read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    return None


def write(key: str, code: bytes) -> None:
    """Other processes see the whole entry or none of it."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder()
        descriptor, draft = tempfile.mkstemp(dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(draft, folder / key)
        finally:
            Path(draft).unlink(missing_ok=True)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _folder() -> Path:
    """The folder holds machine code that this process will run, so nobody else may be able to write to it."""
    chosen = os.environ.get("OPRUNTIME_CACHE_DIR")
    root = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opruntime")
    Path(root).mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = Path(root, "kernels")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(folder)
    return folder
