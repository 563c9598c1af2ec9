"""Puts a model's stored files into a folder, for a child to work on."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.orm import Session

from tunefleet.core.model_plan import Plan
from tunefleet.protocol.steps import Extents, ModelChoice, OnnxFiles
from tunefleet_db.files import Files, Stored
from tunefleet_db.queries import blobs, job_models
from tunefleet_db.tables import Model

_SMALLEST_SHARED_BYTES = 64 << 10


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tunefleet-model-") as folder:
        yield Path(folder)


def fetch_onnx(files: Files, upload: str, external: Mapping[str, str], folder: Path) -> OnnxFiles:
    """A location is the user's text, so no file is named after it."""
    paths = {key: folder / f"upload{n}" for n, key in enumerate({upload, *external.values()})}
    for key, path in paths.items():
        files.fetch(key, path)
    return OnnxFiles(paths[upload], {location: paths[key] for location, key in external.items()})


def store_tensors(files: Files, path: Path, extents: Extents) -> Stored:
    """Each large tensor gets pieces of its own, which every other file that has it shares."""
    large = (extent for extent in extents if extent[1] - extent[0] >= _SMALLEST_SHARED_BYTES)
    return files.store(path, [cut for extent in large for cut in extent])


@dataclass(frozen=True)
class Lowered:
    """What is read in a transaction, so that the weights can be fetched after it."""

    module_json: bytes
    plan: Plan
    weights: str | None
    """None if they are inside the module, as older releases stored them."""

    @classmethod
    def of(cls, session: Session, model: Model) -> "Lowered":
        weights = job_models.files_of(model, job_models.SOURCE).get(job_models.WEIGHTS)
        return cls(blobs.get(session, model.module_blob), model.plan, weights)

    def fetch(self, files: Files, choices: tuple[int, ...], folder: Path) -> ModelChoice:
        path = folder / "source.weights"
        if self.weights is not None:
            files.fetch(self.weights, path)
        return ModelChoice(self.module_json, self.plan, choices, path)
