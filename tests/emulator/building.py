"""Running g++, with a cache that all ranks, runs and checkouts share."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hpcshard-emulator"


class BuildError(Exception):
    pass


def cached(key, suffix):
    """Name a file of the cache after all that its contents depend on."""
    return CACHE / (hashlib.sha256(repr(key).encode()).hexdigest()[:24] + suffix)


def build(target, source, *flags):
    """Compile source text, unless the target exists. Of ranks that ask at once, one does it."""
    if target.exists():
        return target
    CACHE.mkdir(parents=True, exist_ok=True)
    path, draft = target.with_suffix(".cpp"), target.with_suffix(".draft")
    with open(path, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            path.write_text(source)
            command = [
                "g++",
                "-std=c++17",
                "-fPIC",
                "-pipe",
                f"-I{HERE}",
                *flags,
                path,
                "-o",
                draft,
            ]
            done = subprocess.run(command, text=True, capture_output=True)
            if done.returncode:
                raise BuildError(done.stderr[:4000])
            draft.rename(target)
    return target
