"""What a halo should hold, by numpy.pad."""

import numpy as np
import oracle

BOUNDARIES = "periodic", "edge", "reflect", "symmetric", "constant", "none"


def random_sides(rng, ndim, widths=(0, 1, 1, 2, 3, 7)):
    """A pair for each axis, as the keywords of exchange_halo. Often both sides are alike."""

    def pair(choices):
        low = rng.choice(choices)
        return low, rng.choice([low, rng.choice(choices)])

    choices = {"width": widths, "boundary": BOUNDARIES, "fill": range(-9, -1)}
    return {name: [pair(values) for _ in range(ndim)] for name, values in choices.items()}


def padded_part(whole, layout, rank, width, boundary, fill, corners=True, before=0):
    """A rank's padded part, in an array that held ``before`` everywhere."""
    for axis, sides in enumerate(zip(width, boundary, fill, strict=True)):
        parts = []
        for end, (count, name, value) in enumerate(zip(*sides, strict=True)):
            pad = np.zeros((whole.ndim, 2), int)
            pad[axis, end] = count
            if name in ("constant", "none"):
                padded = np.pad(whole, pad, constant_values=before if name == "none" else value)
            else:
                padded = np.pad(whole, pad, name.replace("periodic", "wrap"))
            parts.append(np.split(padded, [whole.shape[axis] if end else count], axis)[end])
        whole = np.concatenate([parts[0], whole, parts[1]], axis)
    box = layout.box(rank)
    window = [slice(s.start, s.stop + sum(pair)) for s, pair in zip(box, width, strict=True)]
    part = whole[(*window, ...)].copy()
    if not corners:
        axes = zip(np.indices(part.shape), part.shape, width, strict=True)
        outside = sum((i < low) | (i >= n - high) for i, n, (low, high) in axes)
        part[outside > 1] = before
    return part


def one_box_each(rng, shape, mesh):
    """Any layout that can have a halo."""
    while True:
        layout = oracle.random_layout(rng, shape, mesh)
        if not any(
            getattr(p, name, 0) for p in layout.placements for name in ("sections", "block")
        ):
            return layout
