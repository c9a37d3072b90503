"""The compiled core, whose source is in device/core/. It links no MPI, and runs without the GIL."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

def create_memory(name: str, size: int, half_bytes: int, /) -> int:
    """Return the descriptor of memory for a segment. It has no name in any file system."""

def digest(numbers: Sequence[int], /) -> int:
    """Condense the places of a message's sender and receiver, and its shape, into 64 bits."""

class Segment:
    """The memory through which ``size`` ranks exchange data, mapped by the one at ``place``."""

    def __init__(
        self, descriptor: int, size: int, half_bytes: int, place: int, shares_cores: bool, /
    ) -> None: ...
    def flags(self) -> int:
        """Return the flags that any rank had at the last check."""

    def has_entered(self, place: int, /) -> bool:
        """Tell whether a rank has come to the barrier that this one has last entered."""

    def pack_rows(self, arrays: Sequence[Any], dest: Any, ranks: Any, /) -> int:
        """Write row i of each array for rank ``dest[i]``, to be read after the next barrier.

        ``ranks`` are those of the segment. The result is the number of rows that leave, or -1 if
        the arrays are strided or too large, or ``dest`` has another rank.
        """

    def unpack_rows(self, arrays: Sequence[Any], dest: Any, ranks: Any, /) -> list[Any]:
        """After that barrier, return for each array the rows that this rank has been sent."""

    def bind_splits(
        self,
        output: Any,
        input: Any,
        output_sizes: Any,
        input_sizes: Any,
        places: Sequence[int],
        call_hash: bytes,
        /,
    ) -> tuple[Table, int] | None:
        """Make a table, ready to repeat, for an all-to-all among ``places``; and give its balance.

        The table runs on ``(input, output)``. The result is None unless those are contiguous and
        apart, the sizes are right, and all fits one round. Python then says what is wrong.
        """

    def close(self) -> None:
        """Unmap it. Its tables can then no longer run."""

class Table:
    """Rounds of box operations, bound to the shapes, strides and dtypes of some arrays.

    A round is ``(pack, local, unpack)``. With a barrier it also has ``sends`` and ``receives``,
    whose items are ``(place, offset, nbytes)``. A box that exceeds its array is a ValueError.
    """

    def __init__(
        self,
        rounds: Iterable[Sequence[Any]],
        arrays: Sequence[Any],
        segment: Segment | None,
        float8_tables: Callable[[Any], Any],
        is_repeatable: bool = False,
        streams: int = -1,
        /,
    ) -> None: ...
    def fits(self, arrays: Sequence[Any], /) -> bool:
        """Tell whether arrays lie as those did that it was bound to, and can be written."""

    @overload
    def run(self, arrays: Sequence[Any], /) -> int: ...
    @overload
    def run(
        self,
        arrays: Sequence[Any],
        call_hash: bytes | None,
        position: int,
        seconds: float,
        sleeps: bool,
        /,
    ) -> int:
        """Run from the start, or from the position that the last run has returned.

        The first barrier compares ``call_hash`` before any array is written. A barrier is waited
        for only so many ``seconds``. The result is 0 at the end, a position while it is waiting,
        or one of the negative statuses in runtime/segment.py.
        """

    def repeat(self, arrays: Sequence[Any], caller: Any, unfinished: list[Any], /) -> bool | None:
        """Run with the last hash, unless Python has to check the arrays first: then return False.

        If the run does not end at once, append ``(caller, arrays, status)`` to ``unfinished`` and
        return None. No signal handler can come between the run and that record of it.
        """
