"""Records what `test_recorded.py` opens: python -m tests.releases.record COMMIT"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

from benchmarks.releases import install
from tests.releases import RECORDED, dumps, stored, surface
from tests.support import servers
from tests.support.program import Site


def surface_of(cluster):
    """Of the tunefleet that runs this cluster."""
    in_python = json.loads(cluster.site.python(surface.__file__))
    return sorted({*in_python, *surface.of_api(cluster.get("/openapi.json"))})


def main(commit):
    release, folder = install(commit), RECORDED / commit
    folder.mkdir(parents=True, exist_ok=True)
    with servers.postgres() as postgres:
        for backend in ("sqlite", "postgresql"):
            with tempfile.TemporaryDirectory() as scratch:
                url = postgres.create_database("old") if backend == "postgresql" else None
                site = Site(Path(scratch), release.python, machine="host", database_url=url or "")
                seen = stored.fill(site, release.examples)
                dumps.save(url or site.sqlite_url, folder / f"{backend}.sql.xz")
                (folder / f"{backend}.json.xz").write_bytes(
                    lzma.compress(json.dumps(seen).encode())
                )
                with site.api() as cluster:
                    (folder / "surface.txt").write_text("\n".join([*surface_of(cluster), ""]))


if __name__ == "__main__":
    main(sys.argv[1])
