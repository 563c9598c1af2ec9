"""Reads what a job holds, in a child, before anything is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tunefleet.core.conditions import Conditions
from tunefleet.core.limits import MAX_PLUGIN_BYTES, MAX_READ_BYTES, MAX_TASKS
from tunefleet.errors import BadInput, PluginFailed, suggest
from tunefleet.formats.dumps import DumpedTrial
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.plugin_files import PluginFile, PluginSet
from tunefleet.protocol.spec import JobSpec, PluginFields, WorkloadSpec
from tunefleet.service.children.handle import Child
from tunefleet_db.files import Files
from tunefleet_db.queries import blobs
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.intake.models import ReadModel, read_model

PARSE_LIMIT_S = 60


@dataclass(frozen=True)
class Entry:
    workload: WorkloadSpec
    function: steps.ParsedFunction
    conditions: Conditions
    """Without `rival_of`, since workloads have no ids yet."""
    argument_names: list[str]
    group: int
    """The position of the first entry that implements the same operator."""
    history: Sequence[DumpedTrial] = ()
    """Its trials on a device of the same class, in another cluster."""
    keeps_its_name: bool = False
    """Whether its record has the workload's name, even if its link needs a suffix."""


@dataclass
class Contents:
    plugins: PluginSet
    entries: list[Entry] = field(default_factory=list)
    model: ReadModel | None = None
    warnings: list[str] = field(default_factory=list)


def read_plugins(context: Services, spec: PluginFields) -> PluginSet:
    plugins = []
    for number, key in enumerate(dict.fromkeys(spec.plugins), start=1):
        name = spec.plugin_names.get(key) or f"plugin_{number}.py"
        if upload_size(context, key, "'plugins'", ".py") > MAX_PLUGIN_BYTES:
            raise BadInput(
                f"plugin {name} is over the limit of {MAX_PLUGIN_BYTES >> 20} MiB; "
                "send its data as the workload's inputs"
            )
        plugins.append(PluginFile(name, read_upload(context, key, "'plugins'", ".py")))
    return tuple(plugins)


def read_contents(context: Services, child: Child, spec: JobSpec, plugins: PluginSet) -> Contents:
    """Raises `PluginFailed` too."""
    contents = Contents(plugins)
    sample_names: set[str] = set()
    dims: set[str] = set()
    parameters: set[str] = set()
    for position, workload in enumerate(spec.workloads):
        label = workload.filename or workload.name or workload.op or f"workloads[{position}]"
        parsed, model = _parse_workload(context, child, workload, label, spec)
        groups: dict[str | int, int] = {}
        for number, function in enumerate(parsed.functions, start=len(contents.entries)):
            conditions = function.conditions(workload.inputs_id, spec.flush_cache)
            names = [argument.name for argument in function.signature.arguments]
            group = groups.setdefault(function.rivals or number, number)
            contents.entries.append(Entry(workload, function, conditions, names, group))
        contents.warnings += parsed.warnings
        sample_names.update(parsed.sample_names)
        if model is not None:
            if contents.model is not None:
                raise BadInput(
                    f"{label}: a job takes one model or one function with ranges; "
                    "send each in a job of its own"
                )
            contents.model = model
            contents.warnings += model.parsed.warnings
            dims.update(model.parsed.dims)
            parameters.update(argument.name for argument in model.parsed.arguments)
        else:
            dims.update(name for function in parsed.functions for name in function.dims)
            parameters.update(a.name for f in parsed.functions for a in f.signature.arguments)
        if len(contents.entries) > MAX_TASKS:
            raise BadInput(f"the job has over {MAX_TASKS} tasks; split it into several jobs")
    # Job-wide, because --dim and --inputs go to every workload of a command.
    _refuse_unused("dims", "symbolic dimension", {n for w in spec.workloads for n in w.dims}, dims)
    _refuse_unused("inputs", "parameter for the sample input", sample_names, parameters)
    check_plugins(child, contents)
    return contents


def check_plugins(child: Child, contents: Contents) -> None:
    if not contents.plugins:
        return
    conditions = [entry.conditions for entry in contents.entries]
    used = {name for each in conditions for name in (each.generator, each.reference) if name}
    found = steps.JobContents(contents.model is not None, used)
    try:
        contents.warnings += child.run(steps.CHECK_JOB, found, PARSE_LIMIT_S)
    except Fault as fault:
        raise PluginFailed(f"the plugins could not be checked: {fault}") from None


def _parse_workload(
    context: Services, child: Child, workload: WorkloadSpec, label: str, spec: JobSpec
) -> tuple[steps.Parsed, ReadModel | None]:
    samples = [
        read_upload(context, key, f"{label}: 'inputs'", ".npz") for key in workload.input_ids
    ]
    try:
        if workload.onnx is None:
            request = steps.ParseRequest(workload, label, next(iter(samples), None))
            parsed = child.run(
                steps.PARSE_RANGED if workload.ranges else steps.PARSE, request, PARSE_LIMIT_S
            )
            return parsed, ReadModel(workload, parsed.model) if parsed.model else None
        upload_size(context, workload.onnx, f"{label}: 'onnx'", ".onnx")
        for key in workload.external_data.values():
            upload_size(context, key, f"{label}: 'external_data'", "weights")
        return read_model(context.database, child, workload, label, samples, spec)
    except Fault as fault:
        limit = (
            f"it ran for over {PARSE_LIMIT_S} s" if workload.onnx is None else "it took too long"
        )
        cause = limit if fault.kind == "timeout" else fault
        raise BadInput(f"{label} could not be read: {cause}") from None


def read_upload(context: Services, key: str, where: str, suffix: str) -> bytes:
    if upload_size(context, key, where, suffix) > MAX_READ_BYTES:
        raise BadInput(
            f"{where} names an upload over the limit of {MAX_READ_BYTES >> 20} MiB; "
            f"send a smaller {suffix} file"
        )
    return b"".join(Files(context.database).chunks(key))


def upload_size(context: Services, key: str, where: str, suffix: str) -> int:
    with context.database.read() as session:
        if blobs.is_upload(session, key):
            return blobs.size_of(session, key)
    raise BadInput(
        f"{where} names no upload ('{key}'); "
        f"send the {suffix} file to POST /v1/uploads, and give the id that comes back"
    )


def _refuse_unused(field: str, what: str, given: set[str], known: set[str]) -> None:
    for name in sorted(given - known):
        remedy = suggest(name, sorted(known)) if known else "they have none, so leave it out"
        raise BadInput.about(field, f"the workloads have no {what} '{name}' ({remedy})")
