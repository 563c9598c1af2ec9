"""Writes an export into a folder."""

import errno
import io
import json
import os
import zipfile
from contextlib import suppress
from pathlib import Path

from tunefleet.errors import BadInput, TunefleetError


def default_folder(job_id: str) -> Path:
    return Path("tunefleet-out", job_id)


def check_folder(folder: Path, overwrite: bool) -> None:
    """Called before tuning too, so that a bad path costs no run."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise BadInput(f"{existing} is not a folder; choose another --out")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise BadInput(f"{existing} cannot be written to; choose another --out")
    if existing == folder and not overwrite and any(folder.iterdir()):
        raise BadInput(f"{folder} is not empty; choose another --out, or add --overwrite")


def write_export(archive: bytes, folder: Path, remedy: str = "choose another folder") -> list[str]:
    """Replaces an earlier export's files and leaves all others. Returns the names written.

    Nothing is replaced until all is written, so a full disk leaves the folder as it was.
    """
    drafts: dict[str, Path] = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stale = _earlier_files(folder)
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            for name in (name for name in files.namelist() if name == Path(name).name):
                if (folder / name).is_dir():
                    raise OSError(errno.EISDIR, f"{name} is a folder")
                drafts[name] = folder / f".{name}.partial"
                drafts[name].write_bytes(files.read(name))
        # By rename: overwriting a library in place would crash whoever has it loaded.
        for name, draft in drafts.items():
            draft.replace(folder / name)
        for name in stale - drafts.keys():
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise TunefleetError(
            f"{folder} could not be written ({error.strerror}); the results are kept, so {remedy}"
        ) from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
    return sorted(drafts)


def _earlier_files(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        result = json.loads((folder / "result.json").read_bytes())
        of_model = {"model.so", "lowered.json"} if result.get("model") else set()
        return {Path(kernel["file"]).name for kernel in result["kernels"]} | of_model
    return set()
