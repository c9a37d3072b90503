"""Exchanges: collectives in which a rank knows only the shapes of its own pieces.

Where the pieces do not go with the check, the ranks that deal with all others first tell them what
they have for each, and their totals. That checks the shapes, and lets all cut the same rounds.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ..device.base import Array, Worker
from ..device.host import HOST
from ..engine.all_to_all_v import AllToAllV, Pieces
from ..engine.request import Request
from ..layout.dtypes import DTYPES, NAMES, DType
from ..layout.layout import Ints
from ..layout.values import MOST_AXES
from ..plan.patterns import over_all
from ..plan.regions import Region
from ..plan.stages import ALL_TO_ALL, Route, TensorRoute
from ..plan.whole_arrays import WholeArrays
from ..runtime.agreement import raise_on_all_ranks
from ..runtime.cache import cached
from ..runtime.hashes import hash_of
from ..runtime.tasks import Steps
from .groups import Members

T = TypeVar("T")

_TOTALS = 2  # a header starts with the elements that its rank sends and receives in all
_HEADER = _TOTALS + MOST_AXES

Root = tuple[str, int] | None
"""For gather ``("dst", rank)``, and for scatter ``("src", rank)``."""


def exchange(
    name: str, members: Members, dtype: DType, sends: Pieces, receives: Pieces, root: Root = None
) -> AllToAllV:
    """Prepare the move of pieces between all members, or between all and one root."""
    signature, call_hash = signature_of(name, members, dtype, root)
    planned = functools.partial(_planned_steps, (name, members, dtype, sends, receives, root))
    return AllToAllV(members.group, signature, call_hash, dtype, (sends, receives), planned)


def all_to_all_stage(
    members: Members, dtype: DType, traffic: tuple[int, int], sends: Pieces, receives: Pieces
) -> WholeArrays:
    """Make the stage of some pieces. This rank's own is copied."""
    rank = members.group.rank
    own = [box for peer, box in sends if peer == rank]
    return WholeArrays(
        dtype,
        traffic,
        [(box, peer) for peer, box in sends if peer != rank],
        [(box, own if peer == rank else [peer]) for peer, box in receives],
        pattern=over_all(ALL_TO_ALL, members.mesh),
    )


@cached
def signature_of(
    name: str, members: Members, dtype: DType, root: Root
) -> tuple[dict[str, str], bytes]:
    """Return what the ranks of an exchange must agree on, and its hash."""
    signature = {"operation": name, "group": members.label, "dtype": NAMES[dtype]}
    if root is not None:
        signature[root[0]] = str(root[1])
    return signature, hash_of(signature)


@cached
class _Planned:
    """An exchange of headers, and then of the pieces in as many rounds as they need."""

    def __init__(
        self, name: str, members: Members, dtype: DType, sends: Pieces, receives: Pieces, root: Root
    ) -> None:
        self._name, self._members, self._dtype, self._pieces = (
            name,
            members,
            dtype,
            (sends, receives),
        )
        self._signature = signature_of(name, members, dtype, root)[0]
        self._is_gather = root is not None and root[0] == "dst"
        told, self._heard = (receives, sends) if self._is_gather else (sends, receives)
        totals = [sum(math.prod(box.shape) for _, box in side) for side in (sends, receives)]
        self._told, self._expected = _headers(told, totals), _headers(self._heard, totals)
        peers = (tuple(peer for peer, _ in side) for side in (told, self._heard))
        self._telling = _telling(members, tuple(self._signature.items()), *peers)
        self._last: tuple[bytes, Request] | None = None
        """What was heard last time, and the request that came of it."""

    def steps(self, arrays: Sequence[Array], result: T, worker: Worker, async_op: bool) -> Steps[T]:
        heard = np.empty_like(self._expected)
        yield from self._telling.steps([self._told, heard], None, HOST, async_op)
        if self._last is None or self._last[0] != heard.tobytes():
            wrong = (heard != self._expected)[:, _TOTALS:].any(axis=1)
            if self._members.are_checked and wrong.any():
                error = self._misfit(self._heard[wrong.argmax()], heard[wrong.argmax()])
                yield from raise_on_all_ranks(self._members.group, self._name, error)
            self._last = heard.tobytes(), self._moving(heard, len(arrays))
        return (yield from self._last[1].steps(arrays, result, worker, async_op))

    def _moving(self, heard: Ints, arrays: int) -> Request:
        sent, received = heard[:, :_TOTALS].max(axis=0).tolist()
        if len(heard) == 1:  # the root's totals; no other rank moves more than the root does
            sent = received = max(sent, received)
        stage = all_to_all_stage(self._members, self._dtype, (sent, received), *self._pieces)
        routes = [TensorRoute(stage.route(), range(arrays))]
        return Request(self._signature, self._members.group, routes)

    def _misfit(self, piece: tuple[int, Region], header: Ints) -> ValueError:
        theirs = tuple(extent for extent in header[_TOTALS:].tolist() if extent >= 0)
        ours, other = (self._members.group.rank, piece[1].shape), (piece[0], theirs)
        (sender, sent), (receiver, room) = (ours, other) if self._is_gather else (other, ours)
        return ValueError(
            f"rank {sender} sends shape {sent}, but {self._target(sender)} has shape {room} "
            f"on rank {receiver}"
        )

    def _target(self, sender: int) -> str:
        place = self._members.place_of(sender)
        return {
            "all_to_all": f"output_list[{place}]",
            "all_to_all_single": f"split {place} of the output",
            "gather": f"gather_list[{place}]",
            "scatter": "the array",
        }[self._name]


def _planned_steps(
    case: tuple[str, Members, DType, Pieces, Pieces, Root],
    arrays: Sequence[Array],
    result: T,
    worker: Worker,
    async_op: bool,
) -> Steps[T]:
    return _Planned(*case).steps(arrays, result, worker, async_op)


def _headers(pieces: Pieces, totals: list[int]) -> Ints:
    headers = np.full((len(pieces), _HEADER), -1, np.int64)
    for header, (_, box) in zip(headers, pieces, strict=True):
        header[: _TOTALS + len(box.shape)] = *totals, *box.shape
    return headers


@cached
def _telling(
    members: Members,
    signature: tuple[tuple[str, str], ...],
    told: Sequence[int],
    heard: Sequence[int],
) -> Request:
    """Prepare the exchange of headers with some ranks, which serves pieces of any shape."""
    sends, receives = (
        tuple((peer, Region(array, (row, 0), (1, _HEADER))) for row, peer in enumerate(peers))
        for array, peers in enumerate((told, heard))
    )
    most = members.size * _HEADER
    stage = all_to_all_stage(members, DTYPES["int64"], (most, most), sends, receives)
    return Request(
        dict(signature), members.group, [TensorRoute(Route([stage]), [0, 1])], traced=False
    )
