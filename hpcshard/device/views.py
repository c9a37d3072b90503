"""Views in which a pattern that repeats along an array's axes is a plain box."""

from collections.abc import Sequence

from ..plan.cyclic.strided import Repeats, Strided, shape_with, strides_with
from ..plan.cyclic.views import Views
from ..plan.steps import slices
from .seam import Array
from .selection import device_of


def view_with(array: Array, repeats: Repeats) -> Array:
    """See an array on any device with further axes. Only its boxes are free of overlap."""
    if not any(repeats):
        return array
    shape, strides = shape_with(array.shape, repeats), strides_with(array.strides, repeats)
    # NumPy passes the dtype through the array interface, which cannot name every float8.
    bits = array.view("uint8") if array.dtype.itemsize == 1 else array
    return device_of(array).xp.lib.stride_tricks.as_strided(bits, shape, strides).view(array.dtype)


def box_in(array: Array, box: Strided) -> Array:
    """Return a strided box of an array."""
    return view_with(array, box.repeats)[slices(box.start, box.shape)]


def add_views(arrays: Sequence[Array], views: Views) -> list[Array]:
    """Return a call's own arrays, followed by the views that its routes address."""
    own = arrays[: next(iter(views))]
    return [*own, *(view_with(own[number], repeats) for number, repeats in views.values())]
