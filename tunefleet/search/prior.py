"""What is known of a device's candidates before any is measured: how far off the estimate is."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import resources
from typing import Any

import numpy as np

from tunefleet.search.features import ESTIMATE, SCHEMAS, Features, Floats, stages_of

_SHIPPED = resources.files(__package__) / "prior.npz"


@dataclass(frozen=True)
class Trees:
    """The nodes of all trees in one list. A leaf is its own child.

    They are stored and walked as plain arrays, so no search waits for XGBoost to be imported.
    """

    schema: tuple[str, ...]
    roots: Any
    features: Any
    thresholds: Any
    children: Any
    """For each node, the one for values below its threshold, and the one for the others."""
    values: Any

    @classmethod
    def from_bytes(cls, content: bytes) -> "Trees":
        with np.load(io.BytesIO(content)) as archive:
            arrays = dict(archive)
        if (schema := tuple(arrays.pop("schema").tolist())) not in SCHEMAS.values():
            raise ValueError("the prior was trained on other features; train it again")
        return cls(schema, **arrays)

    def to_bytes(self) -> bytes:
        np.savez_compressed(stream := io.BytesIO(), **vars(self))
        return stream.getvalue()

    def predict(self, rows: Floats) -> Floats:
        flat, starts = rows.astype("float32").ravel(), np.arange(len(rows))[:, None] * rows.shape[1]
        nodes, children = np.tile(self.roots, (len(rows), 1)), self.children.ravel()
        while True:
            is_above = flat.take(starts + self.features.take(nodes)) >= self.thresholds.take(nodes)
            if np.array_equal(following := children.take(2 * nodes + is_above), nodes):
                return np.asarray(self.values.take(nodes).sum(axis=1, dtype=float))
            nodes = following


@dataclass(frozen=True)
class Prior:
    """Each set of trees corrects those before it. With none, it is the estimate alone."""

    corrections: tuple[Trees, ...] = ()

    @classmethod
    def shipped(cls, space: str, fleets_trees: bytes | None = None) -> "Prior":
        stored = (_shipped_trees().get(space), fleets_trees) if space in SCHEMAS else ()
        return cls(tuple(map(_read, filter(None, stored))))

    def log_cycles(self, candidates: Sequence[Features]) -> Floats:
        """A candidate without the schema's features keeps its estimate."""
        found = np.array([features[ESTIMATE] for features in candidates], float)
        if not self.corrections:
            return found
        schema = self.corrections[0].schema
        if stages := [(n, row) for n, x in enumerate(candidates) for row in stages_of(x, schema)]:
            owners, rows = map(np.array, zip(*stages, strict=True))
            cycles = np.exp(rows[:, 0] + sum(trees.predict(rows) for trees in self.corrections))
            found[owners] = np.log(np.bincount(owners, cycles)[owners])
        return found


@cache
def shipped_key() -> str:
    """A fleet's trees hold only on top of the prior that they were trained with."""
    return hashlib.sha256(_SHIPPED.read_bytes()).hexdigest()


def ship(space: str, trees: Trees) -> None:
    """In place of the space's own. The others stay, as their devices may not be to hand."""
    every = _shipped_trees() | {space: trees.to_bytes()}
    parts: dict[str, Any] = {name: np.frombuffer(each, "uint8") for name, each in every.items()}
    np.savez(str(_SHIPPED), **parts)


@cache
def _shipped_trees() -> dict[str, bytes]:
    with _SHIPPED.open("rb") as file, np.load(file) as archive:
        return {space: content.tobytes() for space, content in archive.items()}


_read = lru_cache(8)(Trees.from_bytes)
