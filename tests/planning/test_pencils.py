"""The layouts that FFTs pass through."""

import math

import numpy as np
import pytest

from hpcshard import Layout, ProcessMesh, Shard
from hpcshard.compute.fft.axes import axes_of
from hpcshard.compute.fft.pencils import pencils


def route(layout, axes, real, spectrum=None):
    return pencils(layout, axes_of(layout.shape, real, axes, None, None), spectrum)


@pytest.mark.parametrize(
    ("shape", "mesh", "split", "axes", "real", "reshards"),
    [
        ((256, 256, 256), (8,), (0,), (0, 1, 2), True, 1),
        ((256, 256, 256), (8,), (0,), (1, 2), True, 0),
        ((256, 256, 256), (8, 1), (0, 2), (1, 2), True, 0),
        ((256, 256, 256), (8,), (2,), (0, 1, 2), False, 1),
        ((256, 256, 256), (8,), (2,), (0, 1, 2), True, 2),  # the real axis has to come first
        ((256, 256, 256), (4, 4), (0, 1), (0, 1, 2), True, 1),
        ((256, 256, 256), (64, 64), (0, 1), (0, 1, 2), True, 2),  # one axis is too short for all
        ((3, 512, 512), (8, 8), (1, 2), (1, 2), False, 2),
        ((3, 16, 16, 16), (3,), (1,), (1, 2, 3), True, 1),
        ((64, 512), (8,), (1,), (1,), False, 2),  # the first axis is split only on the way
        ((64, 64, 64, 64), (32, 32, 32), (0, 1, 2), (0, 1, 2, 3), False, 3),
        ((64, 64, 64, 64), (32, 32), (0, 1), (0, 1, 2, 3), False, 1),
    ],
)
def test_few_reshards_through_balanced_layouts(shape, mesh, split, axes, real, reshards):
    ranks = ProcessMesh(np.arange(math.prod(mesh)).reshape(mesh))
    found = route(Layout(shape, ranks, list(map(Shard, split))), axes, real)
    assert len(found) - 1 == reshards
    assert sorted(axis.number for pencil in found for axis in pencil.axes) == list(axes)
    for layout, done, _ in found:
        largest = layout.local_shape(0)
        assert all(largest[axis.number] == layout.shape[axis.number] for axis in done)
        assert math.prod(largest) <= 1.5 * math.prod(layout.shape) / ranks.size


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("shape", [(3, 16), (1, 2, 2), (3, 16, 16), (3, 16, 16, 16), (6, 5, 4, 7)])
def test_on_every_rank_count_components_stay_whole_and_no_coefficient_is_held_twice(shape, real):
    for mesh in [(count,) for count in range(1, 13)] + [(2, 2), (3, 2), (3, 1), (1, 3), (3, 3)]:
        ranks = ProcessMesh(np.arange(math.prod(mesh)).reshape(mesh))
        placements = [Shard(1), Shard(len(shape) - 1)][: len(mesh)]
        spectrum = route(Layout(shape, ranks, placements), range(1, len(shape)), real)[-1].after
        parts = [spectrum.local_shape(rank) for rank in range(ranks.size)]
        assert {part[0] for part in parts} == {shape[0]}
        assert sum(map(math.prod, parts)) == math.prod(spectrum.shape)


def test_a_given_spectrum_costs_no_reshard_more_where_it_can_take_the_last_transforms():
    slabs = Layout((8, 8, 8), ProcessMesh(range(2)), [Shard(0)])
    assert [len(route(slabs, None, True, [Shard(k)])) - 1 for k in range(3)] == [2, 1, 1]
