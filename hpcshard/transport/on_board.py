"""The shared transport of regular stages on the host: each round is one meeting at a board.

Its rounds are short, and each leaves Python's caches cold. So it does all of a round in one step,
without the executor's bookkeeping for rounds that overlap.
"""

from collections.abc import Sequence

from ..device.host import HOST
from ..device.seam import Array
from ..plan.rounds.round import Round
from ..runtime.links.board import Board
from ..runtime.tasks import Steps


def carry_on_board(now: Round, board: Board, arrays: Sequence[Array]) -> Steps[None]:
    """Write on the side of the next meeting, meet, and read the same side."""
    side = board.sides[board.side]
    HOST.do_on_board(now.before, arrays, side)
    waiting = board.arrive()
    if now.meanwhile:
        HOST.do(now.meanwhile, arrays)
    while not board.all_have_arrived():
        yield waiting
    HOST.do_on_board(now.afterwards, arrays, side)
