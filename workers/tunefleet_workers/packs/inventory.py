"""Prints the shared libraries that Python itself and CUDA's runtime need, by loading them.

It is a process of its own, so that nothing else has been loaded.
"""

import importlib
import sys
from contextlib import suppress
from pathlib import Path

from tunefleet.host import gpus

_WITH_LIBRARIES = ("bz2", "ctypes", "hashlib", "lzma", "ssl", "uuid", "zlib")

if __name__ == "__main__":
    for name in _WITH_LIBRARIES:
        with suppress(ImportError):
            importlib.import_module(name)
    if "cuda" in sys.argv[1:]:
        gpus.load_runtime()
    mappings = Path("/proc/self/maps").read_text().splitlines()
    print(*{line.split(maxsplit=5)[-1] for line in mappings if ".so" in line}, sep="\n")
