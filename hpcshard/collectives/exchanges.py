"""Exchanges: collectives in which a rank knows only the shapes of its own pieces.

The ranks that deal with all others first tell them what they have for each, and their totals.
That checks the shapes, and lets all ranks cut the data into the same rounds.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..device.host import HOST
from ..device.seam import Array, Worker
from ..execute.call import Call, Procedure
from ..layout.dtypes import DTYPES, NAMES, DType
from ..layout.layout import Ints
from ..layout.values import MOST_AXES, Shape
from ..plan.patterns import over_all
from ..plan.rounds.schedule import Leg
from ..plan.steps import ALL_TO_ALL, Patch
from ..plan.whole_arrays import WholeArrays
from ..runtime.agreement import object_to
from ..runtime.tasks import Steps
from .groups import Group

T = TypeVar("T")

_TOTALS = 2  # a header starts with the elements that its rank sends and receives in all
_HEADER = _TOTALS + MOST_AXES


class Piece(NamedTuple):
    """What goes to, or comes from, the member at some place in the group."""

    member: int
    patch: Patch
    shape: Shape


Pieces = tuple[Piece, ...]


class Exchange(Procedure):
    """Moves pieces between all members, or between all and one ``root``.

    Args:
        root: For gather ``("dst", rank)``, and for scatter ``("src", rank)``.
    """

    def __init__(
        self,
        name: str,
        group: Group,
        dtype: DType,
        sends: Pieces,
        receives: Pieces,
        root: tuple[str, int] | None = None,
    ) -> None:
        facts = {"operation": name, "group": group.label} | (
            {root[0]: str(root[1])} if root else {}
        )
        super().__init__(group.channel, facts | {"dtype": NAMES[dtype]})
        self._group, self._dtype, self._pieces = group, dtype, (sends, receives)
        self._is_gather = root is not None and root[0] == "dst"
        told, self._heard = (receives, sends) if self._is_gather else (sends, receives)
        totals = [sum(math.prod(piece.shape) for piece in side) for side in (sends, receives)]
        self._told, self._expected = _headers(told, totals), _headers(self._heard, totals)
        rows = WholeArrays(
            DTYPES["int64"],
            (group.size * _HEADER, group.size * _HEADER),
            *self._transfers(_rows(told, 0), _rows(self._heard, 1)),
        )
        self._telling = Call(self.facts, self.channel, [Leg(rows.route(), [0, 1])], traced=False)
        self._moving = functools.lru_cache(maxsize=4)(self._call)

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        heard = np.empty_like(self._expected)
        yield from self._telling.steps([self._told, heard], None, HOST, async_op)
        wrong = heard[:, _TOTALS:] != self._expected[:, _TOTALS:]
        if self._group.are_checked and wrong.any():
            row = int(np.flatnonzero(wrong.any(axis=1))[0])
            yield from object_to(
                self.channel, self.name, self._misfit(self._heard[row], heard[row])
            )
        sent, received = heard[:, :_TOTALS].max(axis=0).tolist()
        if len(heard) == 1:  # the root's totals; any other rank moves no more than the root does
            sent = received = max(sent, received)
        call = self._moving((sent, received), len(arrays))
        return (yield from call.steps(arrays, result, worker, async_op))

    def _call(self, traffic: tuple[int, int], arrays: int) -> Call:
        pattern = over_all(ALL_TO_ALL, self._group.mesh)
        stage = WholeArrays(self._dtype, traffic, *self._transfers(*self._pieces), None, pattern)
        return Call(self.facts, self.channel, [Leg(stage.route(), range(arrays))])

    def _transfers(
        self, sends: Pieces, receives: Pieces
    ) -> tuple[list[tuple[Patch, Shape, int]], list[tuple[Patch, Shape, list[int | Patch]]]]:
        """Name each piece's peer; this rank's own piece is copied."""
        ranks, me = self._group.mesh.process_ids, self._group.position
        own: list[int | Patch] = [piece.patch for piece in sends if piece.member == me]
        return (
            [(patch, shape, ranks[k]) for k, patch, shape in sends if k != me],
            [(patch, shape, own if k == me else [ranks[k]]) for k, patch, shape in receives],
        )

    def _misfit(self, piece: Piece, header: Ints) -> ValueError:
        theirs = tuple(extent for extent in header[_TOTALS:].tolist() if extent >= 0)
        ours = (self.channel.rank, piece.shape)
        other = (self._group.mesh.process_ids[piece.member], theirs)
        (sender, sent), (receiver, room) = (ours, other) if self._is_gather else (other, ours)
        return ValueError(
            f"rank {sender} sends shape {sent}, but {self._target(sender)} has shape {room} "
            f"on rank {receiver}"
        )

    def _target(self, sender: int) -> str:
        place = self._group.mesh.process_ids.index(sender)
        return {
            "all_to_all": f"output_list[{place}]",
            "all_to_all_single": f"split {place} of the output",
            "gather": f"gather_list[{place}]",
            "scatter": "the array",
        }[self.name]


exchange = functools.lru_cache(maxsize=256)(Exchange)


def _headers(pieces: Pieces, totals: list[int]) -> Ints:
    headers = np.full((len(pieces), _HEADER), -1, np.int64)
    for header, piece in zip(headers, pieces, strict=True):
        header[: _TOTALS + len(piece.shape)] = *totals, *piece.shape
    return headers


def _rows(pieces: Pieces, array: int) -> Pieces:
    """Refer to the header of each piece, in an array of them."""
    return tuple(
        Piece(piece.member, Patch(array, (row, 0)), (1, _HEADER))
        for row, piece in enumerate(pieces)
    )
