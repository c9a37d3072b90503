"""What a halo should hold, by numpy.pad."""

import math

import numpy as np
import oracle

BOUNDARIES = "periodic", "edge", "reflect", "symmetric", "constant", "none"
ODD = "antisymmetric", "antireflect"
BOUNDARIES = *ODD, *BOUNDARIES


def random_sides(rng, ndim, widths=(0, 1, 1, 2, 3, 7)):
    """A pair for each axis, as the keywords of exchange_halo. Often both sides are alike."""

    def pair(choices):
        low = rng.choice(choices)
        return low, rng.choice([low, rng.choice(choices)])

    width, boundary = ([pair(values) for _ in range(ndim)] for values in (widths, BOUNDARIES))
    takes = "constant", *ODD
    fill = [[rng.randint(-9, -2) * (name in takes) for name in names] for names in boundary]
    return {"width": width, "boundary": boundary, "fill": fill}


def walls(shape, width):
    """Different wall values for all cells of a padded whole array."""
    return -100 - oracle.numbered([n + sum(pair) for n, pair in zip(shape, width, strict=True)])


def window(layout, rank, width):
    pairs = zip(layout.box(rank), width, strict=True)
    return (*(slice(s.start, s.stop + sum(pair)) for s, pair in pairs), ...)


def with_own_walls(layout, rank, width):
    """A rank's padded array before an exchange: wall values beside its own part, and else -1."""
    whole = walls(layout.shape, width)
    part, own = np.full_like(whole, -1), []
    for s, n, (low, _) in zip(layout.box(rank), layout.shape, width, strict=True):
        ends = (s.start + low if s.start else 0), (s.stop + low if s.stop < n else None)
        own.append(slice(*ends) if s.start < s.stop else slice(0))
    part[(*own, ...)] = whole[(*own, ...)]
    return part[window(layout, rank, width)].copy()


def padded_part(whole, layout, rank, width, boundary, fill, corners=True, own_walls=False):
    """A rank's padded part, in an array of zeros or in one `with_own_walls`."""
    padded = np.array(walls(whole.shape, width) * own_walls, whole.dtype)
    inner = [slice(low, low + n) for n, (low, _) in zip(whole.shape, width, strict=True)]
    padded[(*inner, ...)] = whole
    constants = np.full(padded.shape, np.nan)  # a later axis has the corners, for a wall too
    last = np.full(padded.shape, -1)  # the axis whose constant a cell has
    for axis, sides in enumerate(zip(width, boundary, fill, strict=True)):
        for end, (_, name, value) in enumerate(zip(*sides, strict=True)):
            beyond = slice(inner[axis].stop, None) if end else slice(inner[axis].start)
            if name in ("constant", "none"):
                constants[(slice(None),) * axis + (beyond,)] = np.nan if name == "none" else value
                last[(slice(None),) * axis + (beyond,)] = -1 if name == "none" else axis
    padded[~np.isnan(constants)] = constants[~np.isnan(constants)]
    for axis, (pair, names) in enumerate(zip(width, boundary, strict=True)):
        layers = np.arange(padded.shape[axis])
        for end, name in enumerate(names):
            beyond = slice(inner[axis].stop, None) if end else slice(inner[axis].start)
            if name not in ("constant", "none") and pair[end]:
                mode = name.replace("periodic", "wrap").removeprefix("anti")
                layers[beyond] = np.pad(layers[inner[axis]], pair, mode)[beyond]
        padded = padded.take(layers, axis)
        for end, name in enumerate(names):
            beyond = slice(inner[axis].stop, None) if end else slice(inner[axis].start)
            if name in ODD:
                images = padded[at := (slice(None),) * axis + (beyond,)]
                padded[at] = np.where(last[at] > axis, images, 2 * fill[axis][end] - images)
    part = padded[window(layout, rank, width)].copy()
    if not corners:
        axes = zip(np.indices(part.shape), part.shape, width, strict=True)
        outside = sum((i < low) | (i >= n - high) for i, n, (low, high) in axes)
        part[outside > 1] = with_own_walls(layout, rank, width)[outside > 1] if own_walls else 0
    return part


def deposits(layout, rank, width):
    """Different whole numbers for all cells of all ranks' padded arrays."""
    shape = [n + sum(pair) for n, pair in zip(layout.local_shape(rank), width, strict=True)]
    return np.random.default_rng(rank).integers(-999, 999, shape)


def summed_part(layout, rank, width, boundary, corners=True):
    """The adjoint by its definition: a halo of numbered cells shows what stands for which."""
    numbers, total = 1 + oracle.numbered(layout.shape), np.zeros(math.prod(layout.shape) + 1, int)
    unsplit = [dim for dim, p in enumerate(layout.placements) if not p.is_shard()]
    place = np.array(layout.mesh.coordinate(rank))[unsplit]
    for other in layout.mesh.process_ids:
        if (np.array(layout.mesh.coordinate(other))[unsplit] == place).all():
            zeros = [(0, 0)] * len(width)
            cells = padded_part(numbers, layout, other, width, boundary, zeros, corners)
            np.add.at(total, abs(cells), np.sign(cells) * deposits(layout, other, width))
    return total[1:].reshape(layout.shape)[(*layout.box(rank), ...)]


def one_box_each(rng, shape, mesh):
    """Any layout that can have a halo."""
    while True:
        layout = oracle.random_layout(rng, shape, mesh)
        if not any(
            getattr(p, name, 0) for p in layout.placements for name in ("sections", "block")
        ):
            return layout
