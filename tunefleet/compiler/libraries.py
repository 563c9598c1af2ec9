"""Links what TVM has built."""

import tempfile
from pathlib import Path
from typing import Any


def link(built: Any, linker: str | None, **options: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "library.so")
        built.export_library(str(path), workspace_dir=folder, cc=linker, **options)
        return path.read_bytes()
