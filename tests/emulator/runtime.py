"""Loads runtime.cpp, and puts it in the place of CUDA.

CuPy 14.3 takes each CUDA function from a capsule of ``cuda.bindings`` as it is imported. So this
has to come first.
"""

import ctypes
import os

import cuda.bindings.cydriver
import cuda.bindings.cyruntime

from .building import HERE, build, cached

_OWN_TEXTS = "cudaGetErrorName", "cudaGetErrorString"  # CUDA has these without a card
_set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def _longs(names):
    return [(name, ctypes.c_long) for name in names.split()]


class Settings(ctypes.Structure):
    """How the cards behave; runtime.cpp describes the fields."""

    _fields_ = _longs("cards capability card_bytes eager delay_us failure ipc_fault")
    NO_HANDLE, NO_ACCESS, OTHER_MEMORY = 1, 2, 3


class Counts(ctypes.Structure):
    """What the cards have been asked to do since `clear`."""

    _fields_ = _longs(
        "launches fences synchronisations device_switches to_host to_device allocated "
        "pinned_allocations to_mpi"
    )

    def clear(self):
        ctypes.memset(ctypes.byref(self), 0, ctypes.sizeof(self))

    def as_dict(self):
        return {name: getattr(self, name) for name, _ in self._fields_}


def _load():
    source = (HERE / "runtime.cpp").read_text()
    path = cached([source, (HERE / "launch.h").read_text()], ".so")
    build(path, source, "-O1", "-U_FORTIFY_SOURCE", "-shared", "-Wl,-Bsymbolic")
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # kernels take threadIdx and its kin from it
    for module in cuda.bindings.cydriver, cuda.bindings.cyruntime:
        for name, capsule in module.__pyx_capi__.items():
            if name.startswith("cu") and name not in _OWN_TEXTS:
                _set_pointer(capsule, getattr(library, name, library.emulator_unsupported))
    library.emulator_hold.argtypes = ctypes.c_void_p, ctypes.c_bool
    library.emulator_spoil.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    return library


library = _load()
counts = Counts.in_dll(library, "counts")
settings = Settings.in_dll(library, "settings")
settings.cards = min(
    2, len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").replace(",", " ").split())
)
settings.capability, settings.card_bytes = 90, 80 << 30
settings.eager = {"late": 0, "eager": 1}[os.environ.get("EMULATOR_STREAMS", "late")]
