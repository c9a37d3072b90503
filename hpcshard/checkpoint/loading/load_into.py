"""Loading into a state that exists already."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...collectives.groups import GroupLike
from ...runtime.process.interrupts import INTERRUPTS
from ...storage.files import CheckpointError
from .claims import Strict
from .converting import MisfitError
from .loading import Loading
from .matching import Match


@INTERRUPTS
def load_into(
    path: Any,
    state: Any,
    *,
    strict: Strict = True,
    keys: Iterable[str] | None = None,
    index: Mapping[str, Any] | None = None,
    select: Mapping[str, Any] | None = None,
    group: GroupLike = None,
    verify: bool = True,
    driver: str = "auto",
    progress: bool | None = None,
    cast: bool = False,
    rename: Callable[[str], str | tuple[str, Any] | None] | None = None,
    decode: bool = True,
) -> Any:
    """Fill a state's tensors and arrays in place, set its plain values, and return it.

    Collective over ``group``. Tensors keep their layouts, whatever the saved ones were. A target
    that cannot take its value raises with nothing changed. Damage, and a value that does not fit a
    cast, show only as the file is read, so they may leave arrays partly filled. The other options
    are those of `load`.

    Of an object with ``state_dict`` and ``load_state_dict``, the tensors that the first returns are
    filled. The second gets them with all else that the file has for the object.

    Args:
        strict: Whether the file and the ranks' states, taken together, must have the same keys.
            The file may lack a tied weight, one with the very memory of another target. With
            "targets" the file may have more. If False, either may, and a warning names the arrays
            that are not filled; that none is remains an error.
        cast: Whether to round values to their targets' dtypes, as ``astype`` does. A value that
            overflows is an error, and so is a quantised weight whose scale is left out.
        rename: A function from the path of each array or value in the file to its path in the
            state, or to None to leave it out. Patterns in ``keys`` and ``index`` match either.
            With ``(path, index)`` the array fills that part of the target. The parts of a target
            must fill all of it, and not overlap.

    >>> _ = hs.save("halves.h5", {"a": np.zeros(2), "b": np.ones(2), "step": 7})
    >>> x = hs.empty((4,), hs.create_mesh({"x": -1}), [hs.Shard(0)], dtype="float64")
    >>> parts = {"a": ("x", np.s_[:2]), "b": ("x", np.s_[2:])}
    >>> _ = hs.load_into("halves.h5", {"x": x}, rename=parts.get)
    >>> hs.unshard_dtensor(x).tolist()
    [0.0, 0.0, 1.0, 1.0]
    """
    with Loading("load_into", group, decode=decode, select=select) as loading:
        if not loading.open(path, driver):
            return state
        match: Match = loading.prepare_on_all_ranks(
            lambda: Match(
                loading, state, keys, index, strict=_as_strict(strict), cast=cast, rename=rename
            ),
            lambda: {"strict": str(_as_strict(strict)), "decode": str(bool(decode))},
        )
        match.take_lacking()
        match.check_claims()
        try:
            loading.fill(verify=verify, progress=progress, in_place=True)
        except (CheckpointError, MisfitError) as error:
            if not loading.has_begun:
                raise
            message = f"{error}; the state's arrays may be partly overwritten"
            raise type(error)(message) from error
        return loading.prepare_on_all_ranks(lambda: match.finish(state))


def _as_strict(strict: Any) -> Strict:
    if not isinstance(strict, str):
        return bool(strict)
    if strict != "targets":
        raise ValueError(f"strict must be True, False or 'targets', not {strict!r}")
    return "targets"
