"""What is tried of a job's plugins, after running them and before the first trial."""

import tempfile
from pathlib import Path

from tunefleet.compiler import c_sources
from tunefleet.compiler.extensions import PluginError, supplied
from tunefleet.core import catalog
from tunefleet.errors import BadInput, PluginFailed
from tunefleet.protocol.steps import BuildRequest, JobContents


def check_for_job(job: JobContents) -> list[str]:
    """Returns warnings."""
    if job.has_model and supplied.hooks:
        raise BadInput(
            f"a plugin supplies {' and '.join(supplied.hooks)}, which a model's library would be "
            "built without; leave that out, or submit the model's kernels as a Relax module"
        )
    expected = {*job.names_used, *supplied.operators, *catalog.OPERATORS}
    return [
        f"a plugin supplies {what} for '{name}', but no workload or function has that name"
        for what, known in (("inputs", supplied.inputs), ("a reference", supplied.references))
        for name in sorted(known.keys() - expected)
    ]


def check_for_building(request: BuildRequest) -> None:
    if request.cuda is not None and (supplied.c_sources or "f_export" in supplied.hooks):
        raise PluginFailed(
            "a plugin supplies C sources or f_export, which only a CPU's kernels can use"
        )
    named = {
        function: datatype.name
        for datatype in supplied.datatypes.values()
        for function in (*datatype.operations.values(), *datatype.casts.values())
    }
    try:
        c_sources.objects(request.linker)
        for function, datatype in named.items():
            if not _is_defined(function, request.linker):
                raise PluginError(
                    f"type {datatype} names the C function '{function}', which no C source defines"
                )
    except PluginError as error:
        raise PluginFailed(str(error)) from None


def check_for_measuring(_: None) -> None:
    """That the child got this far shows that the plugins run here."""


def _is_defined(function: str, linker: str | None) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        try:
            options = [f"-Wl,--require-defined={function}"]
            c_sources.link_objects([], Path(folder, "probe.so"), linker, options)
        except PluginError:
            return False
    return True
