"""Linking an ELF object of one function into an image that runs wherever it is copied, with no help from LLVM."""

import struct
from typing import NamedTuple

ALIGNMENT = 4096
"""Where an image may start. AArch64 finds a constant by its page and its place in that page."""

_PROGRAM, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # kinds of section
_WRITTEN, _LOADED = 1, 2  # their flags
_FUNCTION = 2  # a kind of symbol

_RELATIVE = {2, 4, 261}  # R_X86_64_PC32 and _PLT32, R_AARCH64_PREL32
_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_IN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # R_AARCH64_*_ABS_LO12_NC, and the bits that each drops


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    target: int
    alignment: int


def link(code: bytes) -> bytes | None:
    """The image, which starts with the function. None if the object needs more, such as a library's function."""
    table, count = struct.unpack_from("<40xQ12xH", code)
    sections = [_Section(*struct.unpack_from("<4xIQ8xQQ4xIQ", code, table + 64 * i)) for i in range(count)]

    def contents(section: _Section) -> bytes:
        return code[section.offset : section.offset + section.size]

    image, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.kind == _PROGRAM and section.flags & (_LOADED | _WRITTEN) == _LOADED:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += contents(section)
    symbols = list(struct.iter_unpack("<4xBxHQ8x", contents(next(s for s in sections if s.kind == _SYMBOLS))))
    places = [starts[home] + offset if home in starts else None for _, home, offset in symbols]
    if [place for place, (kind, _, _) in zip(places, symbols) if kind & 15 == _FUNCTION] != [0]:
        return None
    for section in sections:
        if section.kind == _RELOCATIONS and section.target in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                place = places[symbol]
                if place is None or not _relocate(image, kind, starts[section.target] + offset, place + addend):
                    return None
    return bytes(image)


def _relocate(image: bytearray, kind: int, place: int, target: int) -> bool:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _RELATIVE:
        word = (target - place) & 0xFFFFFFFF
    elif kind == _PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _IN_PAGE:
        word |= (target & 0xFFF) >> _IN_PAGE[kind] << 10
    else:
        return False
    struct.pack_into("<I", image, place, word)
    return True
