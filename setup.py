"""Declares the compiled core, which is left out where it does not build. See also setup.cfg."""

from glob import glob

import numpy
from setuptools import Extension, setup

core = Extension(
    "hpcshard._core",
    ["hpcshard/device/core/module.cpp"],
    depends=[*glob("hpcshard/device/core/*.h"), "hpcshard/device/values.h"],
    include_dirs=[numpy.get_include()],
    # Fusing a product and a sum would round otherwise than NumPy does.
    extra_compile_args=["-std=c++17", "-O3", "-ffp-contract=off", "-fno-trapping-math"],
    language="c++",
    optional=True,
)
setup(ext_modules=[core])
