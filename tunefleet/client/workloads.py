"""Turns what a Python program has into a job's workloads and plugins."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from tunefleet.client import torch_models
from tunefleet.compiler.extensions import callable_name
from tunefleet.errors import BadInput, TooLarge
from tunefleet.formats import job_files
from tunefleet.plugins import Plugin
from tunefleet.plugins.pickling import from_object
from tunefleet.protocol.plugin_files import PluginFile, PluginSet

PluginLike = Plugin | Callable[[], None] | str | PathLike[str]
"""A `Plugin`, an initializer, or the path of a Python or C file."""
Sample = Mapping[str, Any] | str | PathLike[str]


class Workload:
    """A workload with fields of its own, such as `name`, `dims` or `constants`.

    `schedules` are `Schedule`s of it, and `inputs` is arrays by name, or an .npz file's path.
    A model may have a list of those. A PyTorch module needs `example_inputs`.
    """

    def __init__(
        self,
        source: Any,
        *,
        schedules: Sequence[Any] = (),
        inputs: Sample | Sequence[Sample] | None = None,
        **fields: Any,
    ) -> None:
        self.source, self.schedules, self.inputs, self.fields = source, schedules, inputs, fields


def plugin_files(plugins: Sequence[PluginLike]) -> PluginSet:
    if not isinstance(plugins, list | tuple):
        raise BadInput("`plugins` is a list; put the one plugin in a list")
    return tuple(_plugin_file(*numbered) for numbered in enumerate(plugins, start=1))


def add_workload(reader: job_files.Reader, given: Any, schedules: Sequence[Any] = ()) -> None:
    workload = given if isinstance(given, Workload) else Workload(given)
    source, fields, start = workload.source, dict(workload.fields), len(reader.workloads)
    inputs = workload.inputs
    if isinstance(source, str | PathLike):
        reader.read(str(source), Path())
    elif isinstance(source, Mapping):
        reader.workloads.append(reader.with_files(dict(source), Path()))
    elif torch_models.is_model(source):
        exported = torch_models.export(source, fields.pop("example_inputs", None))
        upload = reader.add_upload(_serialized(exported.model), "the model")
        reader.workloads.append({"onnx": upload, "name": type(source).__name__})
        fields["dims"] = exported.ranges | fields.get("dims", {})
        inputs = (exported.sample or None) if inputs is None else inputs
    elif type(source).__name__ == "ModelProto":
        reader.workloads.append({"onnx": reader.add_upload(_serialized(source), "the model")})
    else:
        from tunefleet.client import tvm_objects

        reader.workloads += tvm_objects.as_workloads(source)
    if own := [*schedules, *workload.schedules]:
        from tunefleet.client import tvm_objects

        fields["traces"] = tvm_objects.as_traces(own)
    if inputs is not None:
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        fields["inputs"] = [_add_sample(reader, sample) for sample in listed]
    for added in reader.workloads[start:]:
        added.update(fields)


def _plugin_file(number: int, plugin: PluginLike) -> PluginFile:
    if isinstance(plugin, str | PathLike):
        return job_files.read_plugin(Path(plugin))
    if isinstance(plugin, Plugin):
        if plugin.datatypes or plugin.intrinsics:
            plugin.register()
        return from_object(str(number), plugin)
    if not callable(plugin):
        raise BadInput(f"{plugin!r:.60} is no plugin; give a Plugin, a function or a file's path")
    return from_object(callable_name(plugin), plugin)


def _serialized(model: Any) -> bytes:
    from google.protobuf.message import EncodeError

    with suppress(EncodeError, ValueError):
        if len(content := model.SerializeToString()) < 1 << 31:
            return bytes(content)
    raise TooLarge(
        "a model of over 2 GiB cannot be sent from memory; save it with "
        "onnx.save(model, FILE, save_as_external_data=True), and give that path"
    )


def _add_sample(reader: job_files.Reader, sample: object) -> str:
    if isinstance(sample, Mapping):
        return reader.add_upload(_as_npz(sample), "the inputs")
    if not isinstance(sample, str | PathLike):
        raise BadInput(
            f"`inputs` holds a {type(sample).__name__}; give a dict of arrays by name, "
            "an .npz file's path, or a list of those"
        )
    return reader.add_file(Path(sample))


def _as_npz(arrays: Mapping[str, Any]) -> bytes:
    import numpy as np

    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()
