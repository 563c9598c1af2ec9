"""Writes an export into a folder."""

import errno
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tunefleet.core import model_files
from tunefleet.errors import BadInput, TunefleetError, Unreachable
from tunefleet.formats import zip_streams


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


def write_export(
    archive: bytes | Iterable[bytes], folder: Path, remedy: str = "choose another folder"
) -> list[str]:
    """Replaces an earlier export's files and leaves all others. Returns the names written.

    Nothing is replaced until all is written, so a full disk or a lost connection changes nothing.
    """
    drafts: dict[str, Path] = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stale = _earlier_files(folder)
        for name, content in zip_streams.read([archive] if isinstance(archive, bytes) else archive):
            if name != Path(name).name:
                continue
            if (folder / name).is_dir():
                raise OSError(errno.EISDIR, f"{name} is a folder")
            drafts[name] = folder / f".{name}.partial"
            with drafts[name].open("wb") as draft_file:
                draft_file.writelines(content)
        # By rename: overwriting a library in place would crash whoever has it loaded.
        for name, draft in drafts.items():
            draft.replace(folder / name)
        for name in stale - drafts.keys():
            (folder / name).unlink(missing_ok=True)
    except zip_streams.Damaged as error:
        raise Unreachable(
            f"the export did not arrive whole ({error}), so nothing was written; export it again"
        ) from None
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
        of_model = model_files.EXPORTED if result.get("model") else set()
        return {Path(kernel["file"]).name for kernel in result["kernels"]} | of_model
    return set()
