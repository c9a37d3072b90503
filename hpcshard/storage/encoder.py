"""Turning an array's values into the numbers that a file stores, with xarray's arithmetic."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..layout.dtypes import DType, accumulator
from .files import CheckpointError

_PIECE_VALUES = 1 << 16  # so that the temporary arrays are small, and stay in the cache


class Encoder(NamedTuple):
    """Stores ``(value - offset) / scale``, and refuses a value that would be read as another."""

    name: str
    """The array, as messages show it."""
    dtype: DType
    """The file's dtype."""
    meant: DType
    """The same, with the sign that ``_Unsigned`` gives it."""
    arithmetic: DType | None = None
    """The dtype in which values are scaled; None if they are not."""
    scale: Any = 1
    offset: Any = 0
    fills: tuple[Any, ...] = ()
    """The stored numbers that readers mask. The first is stored for NaN."""
    fills_as_given: tuple[Any, ...] = ()
    """Unless it is scaled, a value that equals one of these is meant to be masked."""
    valid: tuple[float, float] | None = None
    """The stored numbers that readers do not mask, if that range may be meant in other units."""

    def encode(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        """Fill a flat array, of `dtype` or of the wider one that the format has in its place."""
        if out.dtype == self.dtype:
            out = out.view(self.meant)
        with np.errstate(all="ignore"):
            for at in range(0, len(values), _PIECE_VALUES):
                piece = slice(at, at + _PIECE_VALUES)
                self._encode_piece(values[piece], out[piece])

    def _encode_piece(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        computable = np.uint8 if values.dtype == bool else accumulator(values.dtype)
        numbers = values = values.astype(computable, copy=False)
        if self.arithmetic is not None:
            numbers = values.astype(self.arithmetic)
            numbers -= self.offset
            numbers /= self.scale
        is_nan = np.isnan(values)
        if self.meant.kind in "biu":
            numbers = np.rint(numbers) if numbers.dtype.kind == "f" else numbers
            least, most = _range(self.meant)
            fits = (numbers >= least) & (numbers < most + 1)  # floats hold a power of 2 exactly
            np.copyto(out, numbers, casting="unsafe")
        else:
            out[...] = rounded = numbers.astype(self.dtype, copy=False)
            rounded = rounded.astype(accumulator(self.dtype), copy=False)
            fits = np.isfinite(rounded)
            if not fits.all():
                fits = (fits == np.isfinite(values)) & (np.isnan(rounded) == is_nan)
        if self.fills:
            fits |= is_nan
        if not fits.all():
            raise self._misfit(values[~fits][0])
        if self.valid is not None:
            self._check_valid(values, numbers, *self.valid)
        if self.fills:
            self._check_unmasked(values, out, is_nan)
            np.copyto(out, self.fills[0], where=is_nan)

    def _check_valid(self, values: NDArray[Any], numbers: Any, least: float, most: float) -> None:
        if (lost := (numbers < least) | (numbers > most)).any():
            raise CheckpointError(
                f"{self.name} has the value {values[lost][0]!s}, which would be stored as "
                f"{numbers[lost][0]:g} and masked, since its valid range is {least:g} to {most:g} "
                "and readers compare that with the stored numbers; give valid_range, valid_min "
                f"and valid_max as stored numbers of dtype {self.dtype}, or leave them out"
            )

    def _check_unmasked(self, values: NDArray[Any], out: NDArray[Any], is_nan: Any) -> None:
        for fill in self.fills:
            lost = (out == fill) & ~is_nan
            if self.arithmetic is None and lost.any():
                for given in (fill, *self.fills_as_given):
                    lost &= values != given
            if lost.any():
                raise CheckpointError(
                    f"{self.name} has the value {values[lost][0]!s}, which would be stored as the "
                    f"fill value {fill!s} and read as NaN; give encoding another _FillValue"
                )

    def _misfit(self, value: Any) -> CheckpointError:
        advice = "a wider dtype"
        if np.isnan(value):
            advice = "a _FillValue to store for it, or a floating dtype"
        elif np.isinf(value):
            advice = "a dtype that has infinities, such as float32"
        elif self.arithmetic is not None:
            advice += f", or other factors than scale_factor={self.scale!s} and "
            advice += f"add_offset={self.offset!s}"
        return CheckpointError(
            f"{self.name} has the value {value!s}, which does not fit {self.meant}; "
            f"give encoding {advice}"
        )


def _range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
