"""The shared transport of regular stages on the host: each round is one meeting at a board."""

from ..runtime.links.board import Board
from .seam import Delivery, Transport


class OnBoard(Transport):
    """The worker writes on the side of the next meeting, and reads the same side after it."""

    overlaps = False

    @property
    def _board(self) -> Board:
        assert self.channel.board is not None
        return self.channel.board

    def prepare(self, delivery: Delivery) -> None:
        board = self._board
        delivery.outgoing = delivery.incoming = [(board.sides[board.side], 0)]

    def start(self, delivery: Delivery) -> None:
        delivery.waiting = self._board.arrive()

    def landed(self, delivery: Delivery) -> bool:
        return self._board.all_have_arrived()
