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
        facts = {"operation": name, "group": group.label, "dtype": NAMES[dtype]}
        if root is not None:
            facts[root[0]] = str(root[1])
        super().__init__(group.channel, facts)
        self._group, self._dtype, self._pieces = group, dtype, (sends, receives)
        self._is_gather = root is not None and root[0] == "dst"
        told, self._heard = (receives, sends) if self._is_gather else (sends, receives)
        totals = [sum(math.prod(piece.shape) for piece in side) for side in (sends, receives)]
        self._told, self._expected = _headers(told, totals), _headers(self._heard, totals)
        members = (tuple(piece.member for piece in side) for side in (told, self._heard))
        self._telling = _telling(group, tuple(facts.items()), *members)
        self._last: tuple[bytes, Call] | None = None
        """What was heard last time, and the call that came of it."""

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        heard = np.empty_like(self._expected)
        yield from self._telling.steps([self._told, heard], None, HOST, async_op)
        if self._last is None or self._last[0] != heard.tobytes():
            wrong = (heard != self._expected)[:, _TOTALS:].any(axis=1)
            if self._group.are_checked and wrong.any():
                error = self._misfit(self._heard[wrong.argmax()], heard[wrong.argmax()])
                yield from object_to(self.channel, self.name, error)
            self._last = heard.tobytes(), self._moving(heard, len(arrays))
        return (yield from self._last[1].steps(arrays, result, worker, async_op))

    def _moving(self, heard: Ints, arrays: int) -> Call:
        sent, received = heard[:, :_TOTALS].max(axis=0).tolist()
        if len(heard) == 1:  # the root's totals; no other rank moves more than the root does
            sent = received = max(sent, received)
        pattern = over_all(ALL_TO_ALL, self._group.mesh)
        transfers = _transfers(self._group, *self._pieces)
        stage = WholeArrays(self._dtype, (sent, received), *transfers, None, pattern)
        return Call(self.facts, self.channel, [Leg(stage.route(), range(arrays))])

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
        place = self._group.place_of(sender)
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


@functools.lru_cache(maxsize=256)
def _telling(
    group: Group, facts: tuple[tuple[str, str], ...], told: Sequence[int], heard: Sequence[int]
) -> Call:
    """Prepare the swap of headers with some members, which serves pieces of any shape."""
    sends, receives = (
        tuple(Piece(k, Patch(array, (row, 0)), (1, _HEADER)) for row, k in enumerate(members))
        for array, members in enumerate((told, heard))
    )
    most = group.size * _HEADER
    stage = WholeArrays(DTYPES["int64"], (most, most), *_transfers(group, sends, receives))
    return Call(dict(facts), group.channel, [Leg(stage.route(), [0, 1])], traced=False)


def _transfers(
    group: Group, sends: Pieces, receives: Pieces
) -> tuple[list[tuple[Patch, Shape, int]], list[tuple[Patch, Shape, list[int | Patch]]]]:
    """Name each piece's peer; this rank's own piece is copied."""
    ranks, me = group.mesh.process_ids, group.position
    own: list[int | Patch] = [piece.patch for piece in sends if piece.member == me]
    return (
        [(patch, shape, ranks[k]) for k, patch, shape in sends if k != me],
        [(patch, shape, own if k == me else [ranks[k]]) for k, patch, shape in receives],
    )
