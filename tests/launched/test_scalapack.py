"""Block-cyclic pieces are those that the real ScaLAPACK expects."""

import re
import textwrap

import pytest
from launching import ROOT, code, succeed

pytestmark = pytest.mark.scalapack

SOLVE = """
    from benchmarks import scalapack

    whole = np.random.default_rng(0).normal(size=(103, 108))
    a, b = whole[:, :103], whole[:, 103:]
    ranks = np.arange(hs.get_world_size())
    for grid, block in (ranks[::-1].reshape(2, -1), 4), (ranks[None], 7), (ranks[:, None], 40):
        mesh = hs.ProcessMesh(grid)
        context = scalapack.context_of(mesh)
        lu, x = (scalapack.empty(array.shape, mesh, block) for array in (a, b))
        for array, out in (a, lu), (b, x):
            hs.reshard(hs.shard_tensor(array, mesh, [hs.Shard(0)]), out.layout, out=out)
        axes = zip(b.shape, mesh.coordinate(), mesh.shape)
        expected = [scalapack.call("numroc", n, block, at, 0, count) for n, at, count in axes]
        assert list(x.local.shape) == expected

        pivots, info = np.empty(len(lu.local) + block, np.intc), np.array(-1, np.intc)
        matrices = *scalapack.matrix(lu, context), pivots, *scalapack.matrix(x, context)
        scalapack.call("pdgesv", 103, 5, *matrices, info)
        assert info == 0
        np.testing.assert_allclose(hs.unshard_dtensor(x), np.linalg.solve(a, b), atol=1e-9)
"""


@pytest.mark.parametrize("ranks", [4, 6])
def test_pdgesv_solves_with_our_pieces(ranks):
    succeed(ranks, *code(SOLVE))


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_hand_over_in_the_manual(ranks):
    page = (ROOT / "docs" / "concepts.rst").read_text()
    (example,) = re.findall(r"^\.\. code-block:: python3\n((?:\n| .*\n)+)", page, re.M)
    succeed(ranks, *code(textwrap.dedent(example)))


def test_the_benchmark_agrees_with_pdgemr2d():
    text = """
        from benchmarks.cyclic import block_cyclic
        assert sum(row.peer == "pdgemr2d" for row in block_cyclic(side=300, rounds=1)) == 4
    """
    succeed(2, *code(text))
