"""Turns WORKLOAD arguments into a job: operators, scripts, IR JSON, models and job files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from tunefleet.errors import BadInput
from tunefleet.formats import documents, result_files, stock_files
from tunefleet.formats.uploads import Outgoing, read_whole
from tunefleet.protocol.operator_strings import read_operator, read_pairs
from tunefleet.protocol.plugin_files import PluginFile, from_source
from tunefleet.protocol.spec import ImportSpec, JobSpec, parse_job
from tunefleet.protocol.validation import parse

_SUFFIXES = (".py", ".json", ".yaml", ".yml", ".onnx")

_Spec = TypeVar("_Spec", JobSpec, ImportSpec)


@dataclass(frozen=True)
class Submission(Generic[_Spec]):
    spec: _Spec
    uploads: list[Outgoing]
    """The files whose ids the spec names."""


def assemble(
    arguments: Sequence[str],
    overrides: Mapping[str, object],
    dims: Sequence[str] = (),
    inputs: Sequence[Path] = (),
    shapes: Sequence[str] = (),
    plugins: Sequence[Path] = (),
) -> Submission[JobSpec]:
    """`overrides` are job fields from flags; those that are None were not given."""
    reader = Reader()
    for argument in arguments:
        reader.read(argument, Path())
    for path in plugins:
        reader.add_plugin(read_plugin(path))
    bound = read_pairs(dims, "--dim", "seq=1,128")
    samples = [reader.add_file(path) for path in inputs]
    sizes = read_pairs(shapes, "--shape", "input_ids=1x128")
    if sizes and not any("onnx" in workload for workload in reader.workloads):
        raise BadInput("--shape is for an ONNX model's inputs; bind a script's sizes with --dim")
    for workload in reader.workloads:
        for field, flagged in (("dims", bound), ("shapes", sizes if "onnx" in workload else {})):
            if flagged and isinstance(workload.setdefault(field, {}), Mapping):
                workload[field] = {**workload[field], **flagged}
        if samples:
            workload["inputs"] = samples
    return reader.submission(overrides)


def assemble_import(
    path: Path,
    fields: Mapping[str, object],
    plugins: Sequence[PluginFile] = (),
    inputs: Sequence[Path] = (),
) -> Submission[ImportSpec]:
    reader, files = Reader(), stock_files.find_files(path)
    workloads, records = map(read_whole, files)
    # Damage that shows without TVM is reported before anything is started or sent.
    stock_files.read(workloads, records)
    for plugin in plugins:
        reader.add_plugin(plugin)
    reader.fields = {
        "workloads": reader.add_upload(workloads),
        "records": reader.add_upload(records),
        "inputs": [reader.add_file(file) for file in inputs],
    }
    if (result := files[0].with_name(result_files.RESULT)).is_file():
        # An empty file cannot be uploaded, and the server is the one to warn of a damaged one.
        content = read_whole(result) if result.stat().st_size else b" "
        reader.fields["result"] = reader.add_upload(content)
    reader.fields["name"] = f"import of {path.absolute().name}"[:200]
    return Submission(parse(ImportSpec, reader.fields_with(fields)), list(reader.uploads.values()))


def read_plugin(path: Path) -> PluginFile:
    return from_source(path.name, read_whole(path))


class Reader:
    def __init__(self) -> None:
        self.workloads: list[dict[str, Any]] = []
        self.fields: dict[str, Any] = {}
        self.disputed: set[str] = set()
        self.uploads: dict[str, Outgoing] = {}
        self.plugins: dict[str, str | None] = {}
        """Each one's name, by its id."""

    def submission(self, overrides: Mapping[str, object]) -> Submission[JobSpec]:
        spec = parse_job({**self.fields_with(overrides), "workloads": self.workloads})
        return Submission(spec, list(self.uploads.values()))

    def fields_with(self, overrides: Mapping[str, object]) -> dict[str, Any]:
        given = {name: value for name, value in overrides.items() if value is not None}
        for name in self.disputed - given.keys():
            raise BadInput(f"the job files disagree on '{name}'; set it in one, or with a flag")
        if self.plugins:
            given["plugins"] = list(self.plugins)
            given["plugin_names"] = {key: name for key, name in self.plugins.items() if name}
        return self.fields | given

    def add_plugin(self, plugin: PluginFile) -> None:
        self.plugins[self.add_upload(plugin.content)] = plugin.name

    def add_upload(self, content: bytes, name: str = "data") -> str:
        return self._add(Outgoing.of_bytes(content, name))

    def add_file(self, path: Path) -> str:
        """It is sent from its path, and is never in memory whole."""
        return self._add(Outgoing.of_file(path))

    def _add(self, file: Outgoing) -> str:
        self.uploads[file.id] = file
        return file.id

    def read(self, argument: str, folder: Path, inside_job_file: bool = False) -> None:
        path = folder / Path(argument.strip()).expanduser()
        suffix = path.suffix.lower()
        if suffix not in _SUFFIXES:
            if "=" not in argument and (suffix or "/" in argument):
                raise BadInput(
                    f"{argument}: a workload is an operator such as matmul:m=512,n=512,k=512, "
                    "or a file ending in .onnx, .py, .json or .yaml"
                )
            self.workloads.append(read_operator(argument))
            return
        if suffix == ".onnx":
            self.workloads.append({**self.model_fields(path), "filename": path.name})
            return
        text = _read_text(path)
        if suffix == ".py":
            self.workloads.append({"tvmscript": text, "filename": path.name})
            return
        read = documents.read_json if suffix == ".json" else documents.read_yaml
        document = read(text, str(path))
        if isinstance(document, Mapping) and "root_index" in document:
            self.workloads.append({"ir_json": text, "filename": path.name})
        elif inside_job_file:
            raise BadInput(f"{path}: a job file cannot include another; list its workloads instead")
        else:
            self._read_job(document, path)

    def model_fields(self, path: Path) -> dict[str, Any]:
        # Imported here because it brings NumPy, which would slow down every command.
        from tunefleet.formats.onnx_files import external_files

        upload = self.add_file(path)
        if not (external := external_files(path) if path.is_file() else {}):
            return {"onnx": upload}
        return {"onnx": upload, "external_data": {k: self.add_file(p) for k, p in external.items()}}

    def _read_job(self, document: object, path: Path) -> None:
        if not isinstance(document, Mapping) or not isinstance(document.get("workloads"), list):
            raise BadInput(
                f"{path}: a job file needs a 'workloads' list, and IR must come from "
                "tvm.ir.save_json; this is neither"
            )
        for name, value in document.items():
            if (
                name not in ("workloads", "plugins")
                and name in self.fields
                and self.fields[name] != value
            ):
                self.disputed.add(name)
        self.fields |= document
        listed = document.get("plugins")
        for entry in map(str, listed if isinstance(listed, list) else ()):
            if (file := Path(entry.strip()).expanduser()).suffix:
                self.add_plugin(read_plugin(path.parent / file))
            else:
                self.plugins.setdefault(entry, None)
        for entry in document["workloads"]:
            if isinstance(entry, str):
                self.read(entry, path.parent, inside_job_file=True)
            elif isinstance(entry, Mapping):
                self.workloads.append(self.with_files(dict(entry), path.parent))
            else:
                raise BadInput(f"{path}: each workload is a string or a mapping, not {entry!r}")

    def with_files(self, workload: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Put in the content of the files that the workload names."""

        def path_of(value: object, suffix: str) -> Path | None:
            if not isinstance(value, str) or "\n" in value.strip():
                return None
            path = folder / Path(value.strip()).expanduser()
            return path if path.suffix.lower() == suffix else None

        def path_in(field: str, suffix: str) -> Path | None:
            return path_of(workload.get(field), suffix)

        for field, suffix in (("tvmscript", ".py"), ("ir_json", ".json")):
            if path := path_in(field, suffix):
                workload = {"filename": path.name, **workload, field: _read_text(path)}
        if path := path_in("onnx", ".onnx"):
            workload = {"filename": path.name, **workload, **self.model_fields(path)}
        if (given := workload.get("inputs")) is not None:
            workload["inputs"] = [
                self.add_file(path) if (path := path_of(sample, ".npz")) else sample
                for sample in (given if isinstance(given, list) else [given])
            ]
        return workload


def _read_text(path: Path) -> str:
    return documents.decode(read_whole(path), str(path))
