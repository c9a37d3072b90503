"""With this folder on PYTHONPATH, any Python program runs on the emulator."""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
importlib.import_module("emulator")
