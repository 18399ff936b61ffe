"""Seeded random sampling of a corpus. A prefix is not representative, since corpora are often sorted by topic."""

import heapq
import itertools
import random
from collections.abc import Iterable


def sample_items[T](items: Iterable[T], count: int, seed: int = 0) -> list[T]:
    """Return `count` elements of `items`, sampled uniformly without replacement using `seed`.

    This takes one pass and O(`count`) memory. If there are at most `count` elements, all are returned in their
    original order.
    """
    iterator, draw_uniform = iter(items), random.Random(seed).random
    first_items = list(itertools.islice(iterator, count + 1))
    if len(first_items) <= count:
        return first_items
    return heapq.nsmallest(count, itertools.chain(first_items, iterator), key=lambda _: draw_uniform())
