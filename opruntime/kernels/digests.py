"""Digests of a model's files and arrays, which name it in the cache.

Hashing a large file takes as long as the rest of a warm start, so its digest is cached under the file's identity and
times. The time of its last change is the system's own, which no program that writes to it can set back.
"""

import hashlib
import os

import numpy as np

from opruntime import cache
from opruntime.kernels import mapped_files, pool
from opruntime.kernels.mapped_files import MappedFile

_CHUNK = 1 << 22
_SMALLEST_REMEMBERED = 1 << 20


def of_bytes(memory: np.ndarray) -> object:
    """Something that is equal only for equal bytes."""
    place = mapped_files.locate(memory)
    return _hashed(memory) if place is None else (of_file(place[0]), place[1], memory.size)


def of_file(file: MappedFile) -> str:
    if file.digest is None:
        key = "d" + hashlib.sha256(repr(file.signature).encode()).hexdigest() if _is_settled(file) else None
        stored = key and cache.read(key, "plans")
        file.digest = stored.decode() if stored else _hashed(file.bytes)
        file.check()
        if key and not stored:
            cache.write(key, file.digest.encode(), "plans")
    return file.digest


def _is_settled(file: MappedFile) -> bool:
    """Whether any change since the file was opened shows in its signature. Windows keeps no time of change."""
    changed = file.signature.ctime_ns
    tick = 2 * 10**9 if changed % 10**7 == 0 else 5 * 10**7  # of the file system's clock, at most
    return os.name == "posix" and file.signature.size >= _SMALLEST_REMEMBERED and 0 < changed < file.opened_ns - tick


def _hashed(memory: np.ndarray) -> str:
    if memory.size <= _CHUNK:
        return hashlib.sha256(memory.data).hexdigest()
    parts = [b""] * -(-memory.size // _CHUNK)

    def hash_part(chunks: slice) -> None:
        part = memory[chunks.start * _CHUNK : chunks.stop * _CHUNK]
        parts[chunks.start] = hashlib.sha256(part.data).digest()
        mapped_files.evict(part)

    with pool.using(pool.default_threads()):
        pool.parallel_for(len(parts), hash_part, memory.size, chunk=1)
    return "chunks" + hashlib.sha256(b"".join(parts)).hexdigest()
