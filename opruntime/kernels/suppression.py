"""NonMaxSuppression. Each class of each image is a lane, and all lanes take their candidates a block at a time."""

import numpy as np

from opruntime.kernels.pool import parallel_for

_CANDIDATES = 64  # in one block
_PAIRS = 1 << 16  # overlaps computed together


def suppress(
    boxes: np.ndarray,
    scores: np.ndarray,
    limit: int,
    iou_threshold: float,
    score_threshold: float | None,
    centred: bool,
) -> np.ndarray:
    """The (image, class, box) of each box that is kept, by falling score within a class."""
    if limit < 1 or not scores.size:
        return np.zeros((0, 3), np.int64)
    classes = scores.shape[1]
    ranked, counts = _rank(scores.reshape(-1, scores.shape[2]), score_threshold)
    outlines, kept = _outlines(boxes, centred), np.zeros(ranked.shape, bool)
    busy = np.flatnonzero(counts)

    def select(part: slice) -> None:
        lanes = busy[part]
        kept[lanes] = _select(outlines, lanes // classes, ranked[lanes], counts[lanes], limit, iou_threshold)

    parallel_for(len(busy), select, int(counts.sum()) * _CANDIDATES, _PAIRS // _CANDIDATES**2)
    lanes, places = np.nonzero(kept)
    return np.stack([lanes // classes, lanes % classes, ranked[lanes, places]], axis=1).astype(np.int64)


def _rank(scores: np.ndarray, threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Each lane's candidates, best first and earliest first among equals, and how many it has."""
    passes = ~np.isnan(scores) if threshold is None else scores > threshold
    found = np.flatnonzero(passes)
    ends = np.searchsorted(found, np.arange(len(scores) + 1) * scores.shape[1])
    counts = np.diff(ends)
    # A score's bits above the box's number make one integer key, which sorts far faster than a stable argsort.
    bits = (0 - scores.ravel()[found]).view(np.int32)
    ordered = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64)
    keys = np.full((len(scores), counts.max()), 0x7FFFFFFF << 32)
    keys[np.arange(keys.shape[1]) < counts[:, None]] = (
        ordered << 32 | found - found // scores.shape[1] * scores.shape[1]
    )
    keys.sort(axis=1)
    return keys & 0xFFFFFFFF, counts


def _outlines(boxes: np.ndarray, centred: bool) -> np.ndarray:
    """[5, images, boxes]: the two low edges, the two high edges and the area."""
    first, second = np.split(np.moveaxis(boxes, 2, 0), 2)
    if centred:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    return np.concatenate([low, high, (high - low).prod(axis=0, keepdims=True)])


def _overlapping(a: np.ndarray, b: np.ndarray, threshold: float) -> np.ndarray:
    """[lanes, i, j]: whether box i of `a` and box j of `b` overlap by more than the threshold."""
    a, b = a[..., None], b[:, :, None]
    sides = np.minimum(a[2:4], b[2:4])
    sides -= np.maximum(a[:2], b[:2])
    shared = sides[0].clip(0, np.inf) * sides[1].clip(0, np.inf)
    return shared / (a[4] + b[4] - shared) > threshold


def _select(
    outlines: np.ndarray, images: np.ndarray, ranked: np.ndarray, counts: np.ndarray, limit: int, threshold: float
) -> np.ndarray:
    kept, totals = np.zeros(ranked.shape, bool), np.zeros(len(ranked), np.intp)
    winners = np.zeros((5, len(ranked), min(limit, ranked.shape[1])), outlines.dtype)  # an empty box overlaps none
    for start in range(0, counts.max(), _CANDIDATES):
        lanes = np.flatnonzero((counts > start) & (totals < limit))
        if not lanes.size:
            break
        places = np.arange(start, min(start + _CANDIDATES, counts.max()))
        block = np.ascontiguousarray(outlines[:, images[lanes, None], ranked[lanes[:, None], places]])
        alive = places < counts[lanes, None]
        for first in range(0, totals[lanes].max(), step := _PAIRS // alive.size + 1):
            earlier = winners[:, lanes, first : min(first + step, totals[lanes].max())]
            alive &= ~_overlapping(block, np.ascontiguousarray(earlier), threshold).any(axis=2)
        # A candidate stays unless a better one that stays overlaps it. Each round settles at least one more.
        beats = _overlapping(block, block, threshold) & (places[:, None] < places)
        stays = alive
        while not np.array_equal(stays, update := alive & ~(beats & stays[:, :, None]).any(axis=1)):
            stays = update
        slots = totals[lanes, None] + stays.cumsum(axis=1) - 1
        rows, columns = np.nonzero(stays & (slots < limit))
        kept[lanes[rows], start + columns] = True
        winners[:, lanes[rows], slots[rows, columns]] = block[:, rows, columns]
        totals[lanes] = np.minimum(slots[:, -1] + 1, limit)
    return kept
