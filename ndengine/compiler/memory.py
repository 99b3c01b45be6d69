"""Pack temporaries into one arena, so that those whose lives do not overlap share bytes."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
_ALIGNMENT = 64


def pack(uses: Sequence[Iterable[Key]], sizes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    """Give an offset to each key of `sizes`, and return those and the size of the arena.

    `uses` lists what each step touches. A key takes the smallest free block that fits it without
    wasting more than three quarters; among equals, the last one freed, which is still in cache.
    """
    steps = [[key for key in dict.fromkeys(keys) if key in sizes] for keys in uses]
    last_step = {key: number for number, keys in enumerate(steps) for key in keys}
    blocks: dict[Key, tuple[int, int]] = {}
    free: dict[int, list[int]] = defaultdict(list)
    free_sizes: list[int] = []
    total = 0
    for number, keys in enumerate(steps):
        for key in keys:
            if key in blocks:
                continue
            size = -(-sizes[key] // _ALIGNMENT) * _ALIGNMENT
            place = bisect.bisect_left(free_sizes, size)
            if place < len(free_sizes) and free_sizes[place] <= 4 * size:
                size = free_sizes[place]
                blocks[key] = free[size].pop(), size
                if not free[size]:
                    del free_sizes[place]
            else:
                blocks[key] = total, size
                # Blocks a whole number of pages apart would compete for the same cache sets.
                total += size + _ALIGNMENT * (size > 0 and size % 4096 == 0)
        for key in keys:
            if last_step[key] == number:
                offset, size = blocks[key]
                if not free[size]:
                    bisect.insort(free_sizes, size)
                free[size].append(offset)
    return {key: offset for key, (offset, _) in blocks.items()}, total
