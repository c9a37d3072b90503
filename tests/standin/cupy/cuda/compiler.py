"""Compiles CUDA source with g++, for host memory. The result is the path of a library."""

import fcntl
import hashlib
import re
import subprocess
from pathlib import Path

_BUILT = Path(__file__).parent.parent / "__pycache__" / "kernels"
# A misaligned access would be an error on a GPU, so it traps here.
_FLAGS = """-O1 -std=c++17 -ffp-contract=off -fno-strict-aliasing -shared -fPIC -w
-fsanitize=alignment -fsanitize-undefined-trap-on-error"""
_BEFORE = """
#include <math.h>
#include <string.h>
#define __device__
static struct { unsigned x; } blockIdx, threadIdx;
"""
# The blocks run last to first, so that a box which counts on an earlier one goes wrong.
_AFTER = """
extern "C" const unsigned long argument_bytes = sizeof(ARGUMENT);
extern "C" void launch_NAME(unsigned blocks, unsigned threads, const ARGUMENT* argument) {
  for (blockIdx.x = blocks; blockIdx.x-- > 0;)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) NAME(*argument);
}
"""
_KERNEL = re.compile(r'extern "C" __global__ void (\w+)\(const __grid_constant__ (\w+) ')


class CompileException(Exception):
    pass


def compile_using_nvrtc(source, options=()):
    assert "--fmad=false" in options, "g++ is told not to contract, so NVRTC has to be as well"
    name, argument = _KERNEL.search(source).groups()
    text = _BEFORE + _KERNEL.sub(r"static void \1(const \2& ", source)
    text += _AFTER.replace("NAME", name).replace("ARGUMENT", argument)
    library = _BUILT / f"{hashlib.sha256((_FLAGS + text).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        with open(library.with_suffix(".lock"), "w") as lock:  # one rank builds it for all
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                draft = library.with_suffix(".draft")
                command = ["g++", *_FLAGS.split(), "-xc++", "-", "-o", draft]
                built = subprocess.run(command, input=text, text=True, capture_output=True)
                if built.returncode:
                    raise CompileException(built.stderr)
                draft.rename(library)
    return bytes(library), None
