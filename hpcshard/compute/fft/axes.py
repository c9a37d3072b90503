"""One axis of a transform: its kind, and which of its modes are kept."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...layout.layout import Ints
from ...layout.values import Shape, as_axis, as_int

KINDS = "fft", *(f"{name}{number}" for name in ("dct", "dst") for number in (1, 2, 3, 4))
HALVED = "rfft"
"""The kind that the last "fft" axis of a real tensor has."""

_POWER = {"backward": 1, "ortho": 0.5, "forward": 0}


class Axis(NamedTuple):
    """An axis of ``length`` points, whose spectrum is that of a grid of ``modes`` points."""

    number: int
    kind: str
    length: int
    modes: int

    @property
    def is_padded(self) -> bool:
        """Whether some modes are dropped."""
        return self.modes < self.length

    @property
    def is_periodic(self) -> bool:
        """Whether it is a Fourier transform, and no cosine or sine transform."""
        return self.kind in ("fft", HALVED)

    def coefficients(self, points: int) -> int:
        """Count those of a grid of so many points."""
        return points // 2 + 1 if self.kind == HALVED else points

    @property
    def kept(self) -> list[tuple[slice, slice]]:
        """Where the kept modes lie in the fine spectrum, and in the coarse one."""
        count, zero = self.coefficients(self.modes), self.nyquist
        if self.kind != "fft" or not self.is_padded:
            return [(slice(0, count - (zero is not None)),) * 2]
        positive, negative = (self.modes + 1) // 2, (self.modes - 1) // 2
        ends = (slice(n - negative, n) for n in (self.length, self.modes))
        return [(slice(0, positive),) * 2, *[(next(ends), next(ends))] * bool(negative)]

    @property
    def nyquist(self) -> int | None:
        """The coarse grid's mode that stands for two of the fine one's. It is zero."""
        if not self.is_padded:
            return None
        if self.is_periodic:
            return None if self.modes % 2 else self.modes // 2
        return self.modes - 1 if self.kind in ("dct1", "dst2") else None

    def scale(self, norm: str) -> float:
        """Return the factor that takes the fine grid's coefficients to the coarse grid's."""
        more = {"dct1": -1, "dst1": 1}.get(self.kind, 0)  # to count the intervals
        return float(((self.modes + more) / (self.length + more)) ** _POWER[norm])

    def wave_numbers(self, indices: Ints) -> Any:
        """Count each coefficient's waves along a periodic axis, or its half waves between walls."""
        if self.kind == "fft":
            return (indices + self.modes // 2) % self.modes - self.modes // 2
        return indices + (0.5 if self.kind[-1] in "34" else int(self.kind[:3] == "dst"))


def axes_of(shape: Shape, is_real: bool, axes: Any, kinds: Any, modes: Any) -> list[Axis]:
    """Check the arguments of `plan_fft`."""
    given = range(len(shape)) if axes is None else axes if np.iterable(axes) else [axes]
    numbers = tuple(as_axis(axis, len(shape)) for axis in given)
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"an FFT needs one or more different axes, but they are {numbers}")
    lengths = [shape[axis] for axis in numbers]
    if not all(lengths):
        raise ValueError(f"an FFT needs values along axes {numbers}, but the shape is {shape}")
    kinds = _for_each("fft" if kinds is None else kinds, "kinds", numbers)
    modes = _for_each(lengths if modes is None else modes, "modes", numbers)
    found = []
    for number, kind, length, kept in zip(numbers, kinds, lengths, modes, strict=True):
        if not isinstance(kind, str) or kind not in KINDS:
            raise ValueError(f"each of kinds must be one of {', '.join(KINDS)}, not {kind!r}")
        axis = Axis(number, kind, length, as_int(kept, "each of modes"))
        if not (least := 1 + (kind == "dct1")) <= axis.modes <= length:
            raise ValueError(
                f"a {kind} needs at least {least} modes and at most the axis's length, but axis "
                f"{number} has {length} points and {axis.modes} modes; plan for the fine grid"
            )
        found.append(axis)
    if is_real and "fft" in kinds:
        last = max(k for k, kind in enumerate(kinds) if kind == "fft")
        found[last] = found[last]._replace(kind=HALVED)
    return found


def _for_each(value: Any, what: str, axes: tuple[int, ...]) -> list[Any]:
    if isinstance(value, Mapping):
        raise TypeError(f"{what} is a sequence with an entry for each of axes, not {value!r}")
    entries = (
        list(value) if np.iterable(value) and not isinstance(value, str) else [value] * len(axes)
    )
    if len(entries) != len(axes):
        raise ValueError(f"{what} needs one entry for each of the axes {axes}, but it is {value!r}")
    return entries
