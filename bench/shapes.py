"""Patterns of requests that never repeat.

A shape yields (id, bytes) to allocate and (id, 0) to free, and keeps about `target` bytes live.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

Steps = Iterator[tuple[int, int]]


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return int(math.exp(rng.uniform(math.log(low), math.log(high))))


def cache(rng: random.Random, target: int, size: Callable[[], int]) -> Steps:
    """A full cache that evicts at random."""
    live: list[tuple[int, int]] = []
    total = 0
    for block in itertools.count(1):
        wanted = size()
        while live and total + wanted > target:
            at = rng.randrange(len(live))
            live[at], live[-1] = live[-1], live[at]
            old, freed = live.pop()
            total -= freed
            yield old, 0
        live.append((block, wanted))
        total += wanted
        yield block, wanted


def train(rng: random.Random, target: int) -> Steps:
    """24 layers and a new token count at each step. A third is weights."""
    ids, layers, widths = itertools.count(1), 24, [1, 3, 1, 1, 4, 4, 1, 1 / 512]
    for _ in range(layers * 12):
        yield next(ids), target // 3 // (layers * 12)
    per_token = target * 2 / 3 / (layers * sum(widths) + 48) / 32768
    while True:
        unit, kept = rng.randint(8192, 32768) * per_token, []
        for width in widths * layers:
            passing, saved, size = next(ids), next(ids), int(unit * width) + 1
            yield from [(passing, size), (saved, size), (passing, 0)]
            kept.append((saved, size))
        logits, gradient = next(ids), next(ids)
        yield from [(logits, int(unit * 22)), (gradient, int(unit * 22)), (logits, 0)]
        for saved, size in reversed(kept):
            following = next(ids)
            yield from [(following, size), (saved, 0), (gradient, 0)]
            gradient = following
        yield gradient, 0


def server(rng: random.Random, target: int) -> Steps:
    """Half is weights. A request makes 48 temporaries, and leaves 8 blocks cached for a random time."""
    ids, total = itertools.count(1), 0
    cached: list[tuple[list[int], int]] = []
    for _ in range(256):
        yield next(ids), target // 512
    while True:
        size = log_uniform(rng, 64, 4096) * (target // 80 // 16384) + rng.randrange(512)
        while cached and total + 8 * size > target * 0.4:
            blocks, freed = cached.pop(rng.randrange(len(cached)))
            total -= freed
            yield from ((block, 0) for block in blocks)
        blocks = []
        for _ in range(8):
            passing = [(next(ids), size * width) for width in (1, 3, 1, 8, 8, 1)]
            blocks.append(next(ids))
            yield from [*passing, (blocks[-1], size), *((block, 0) for block, _ in passing)]
        cached.append((blocks, 8 * size))
        total += 8 * size


def frames(rng: random.Random, target: int) -> Steps:
    """Dataframes of 4 to 30 columns, with masks. Random tables are dropped."""
    ids, total = itertools.count(1), 0
    tables: list[tuple[list[int], int]] = []
    while True:
        rows = log_uniform(rng, 100_000, target // 2000)
        columns = [rows * rng.choice((1, 4, 4, 8, 8)) for _ in range(rng.randint(4, 30))]
        columns += [rows // 8] * (len(columns) // 3)
        while tables and total + sum(columns) > target:
            blocks, freed = tables.pop(rng.randrange(len(tables)))
            total -= freed
            yield from ((block, 0) for block in blocks)
        blocks = []
        for size in columns:
            passing = next(ids)
            blocks.append(next(ids))
            yield from [(passing, rows * 4), (blocks[-1], size), (passing, 0)]
        tables.append((blocks, sum(columns)))
        total += sum(columns)


def tide(rng: random.Random, target: int, low: int = MIB, high: int = 16 * MIB) -> Steps:
    """Fill with small blocks, drop a random half, ask for 40% in blocks of 256 MiB, free those, and again."""
    ids, live, total = itertools.count(1), [], 0
    while True:
        while total + high <= target:
            live.append((next(ids), rng.randint(low, high)))
            total += live[-1][1]
            yield live[-1]
        rng.shuffle(live)
        while total > target // 2:
            block, freed = live.pop()
            total -= freed
            yield block, 0
        large = [next(ids) for _ in range(int(target * 0.4) // (256 * MIB))]
        yield from [*((block, 256 * MIB) for block in large), *((block, 0) for block in large)]


def large_then_tide(rng: random.Random, target: int) -> Steps:
    """The same, after one large block has come and gone."""
    yield from [(0, target), (0, 0)]
    yield from tide(rng, target)


def growing(rng: random.Random, target: int, arrays: int = 64, first: int = 512, last: int = 1536) -> Steps:
    """A key-value cache: at each token, every array is replaced by a copy that is one token longer."""
    ids, per_token = itertools.count(1), target // arrays // last
    blocks = [next(ids) for _ in range(arrays)]
    yield from ((block, per_token * first) for block in blocks)
    for tokens in range(first + 1, last + 1):
        for at, old in enumerate(blocks):
            blocks[at] = next(ids)
            yield from [(blocks[at], per_token * tokens), (old, 0)]


# Name: the shape, its usual number of requests, and its usual GiB.
SHAPES: dict[str, tuple[Callable[[random.Random, int], Steps], int, int]] = {
    "train": (train, 300_000, 16),
    "server": (server, 100_000, 16),
    "frames": (frames, 100_000, 16),
    "cache_small": (lambda rng, target: cache(rng, target, lambda: rng.randint(MIB, 16 * MIB)), 30_000, 8),
    "cache_large": (lambda rng, target: cache(rng, target, lambda: rng.randint(16 * MIB, 256 * MIB)), 10_000, 16),
    "tide": (tide, 30_000, 8),
    "large_then_tide": (large_then_tide, 30_000, 8),
    "growing": (growing, 131_000, 6),
}


def requests(name: str, seed: int, gib: float | None = None, share: float = 1) -> list[tuple[int, int]]:
    """The first `share` of a shape's usual requests."""
    shape, count, usual_gib = SHAPES[name]
    return list(itertools.islice(shape(random.Random(seed), int((gib or usual_gib) * GIB)), int(count * share)))


def peak_live(steps: list[tuple[int, int]]) -> int:
    sizes: dict[int, int] = {}
    return max(
        itertools.accumulate(sizes.setdefault(block, size) if size else -sizes.pop(block) for block, size in steps)
    )
