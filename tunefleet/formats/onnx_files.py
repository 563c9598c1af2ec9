"""Reads ONNX files, and leaves their weights in place. Only a client follows a path in one."""

import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import uses_external_data

from tunefleet.core.tensors import Array
from tunefleet.errors import BadInput
from tunefleet.formats import mapped_files
from tunefleet.formats.protobuf_fields import EndsEarly, fields_of, sized_field
from tunefleet.protocol.views import ModelInput, ModelOutline

_Part = TypeVar("_Part", bound=Message)

_IR_VERSION_TAG = b"\x08"
_TO_A_WEIGHT = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_OWN_FILE = "\0"
"""The location of the weights that are in the model's own file. No other file has this name."""
_SMALLEST_LEFT_OUT = 4096
"""In bytes. onnxruntime wants shapes, axes and the like inside the model."""


def external_files(path: Path) -> dict[str, Path]:
    """The files that hold a model's weights, by the locations that the model gives for them."""
    files: dict[str, Path] = {}
    for tensor in filter(uses_external_data, parts_of(_parse(path, str(path)), onnx.TensorProto)):
        if (location := _location_of(tensor)) != _OWN_FILE:
            files[location] = files.get(location) or _beside(path, location)
            _extent_of(tensor, files[location], str(path))
    return files


def outline(path: Path) -> ModelOutline:
    """An input with a stored value counts as a weight."""
    model = _parse(path, "the file")
    weights = {tensor.name for tensor in model.graph.initializer}
    stored = filter(uses_external_data, parts_of(model, onnx.TensorProto))
    return ModelOutline(
        inputs=[_input_of(value) for value in model.graph.input if value.name not in weights],
        external_files=sorted(set(map(_location_of, stored)) - {_OWN_FILE}),
    )


def _input_of(value: onnx.ValueInfoProto) -> ModelInput:
    tensor = value.type.tensor_type
    sizes = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in tensor.shape.dim
    ]
    is_known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    dtype = str(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if is_known else "unknown"
    return ModelInput(
        name=value.name, dtype=dtype, shape=sizes if tensor.HasField("shape") else None
    )


def read_model(path: Path, external: Mapping[str, Path], label: str) -> onnx.ModelProto:
    """`external` gives a file beside `path` for each location. No other file is ever opened.

    The main graph's large weights come out as references to those files, by their own names.
    """
    model = _parse(path, label)
    files = {**external, _OWN_FILE: path}
    for tensor in filter(uses_external_data, parts_of(model, onnx.TensorProto)):
        if (file := files.get(_location_of(tensor))) is None:
            raise BadInput(
                f"{label}: its weights are in other files, such as {_location_of(tensor)!r}; send "
                "it with `tunefleet tune`, or upload those too and name them in 'external_data'"
            )
        _refer(tensor, file.name, *_extent_of(tensor, file, label))
    left_out = {id(t): t for t in model.graph.initializer if uses_external_data(t) and _is_large(t)}
    for tensor in filter(uses_external_data, parts_of(model, onnx.TensorProto)):
        if id(tensor) not in left_out:
            name, offset, length = _reference_of(tensor)
            with path.with_name(name).open("rb") as stream:
                stream.seek(offset)
                tensor.raw_data = stream.read(length)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return model


class Weights:
    """The values of the tensors of a model from `read_model`. The large ones are mapped."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, dict[str, Array]()

    def __getitem__(self, tensor: onnx.TensorProto) -> Array:
        if not uses_external_data(tensor):
            return onnx.numpy_helper.to_array(tensor)
        name, offset, length = _reference_of(tensor)
        if name not in self._files:
            self._files[name] = mapped_files.map_file(self._folder / name)
        content = self._files[name][offset : offset + length]
        return content.view(_element_of(tensor)).reshape(tuple(tensor.dims))


def parts_of(message: Any, kind: type[_Part]) -> Iterator[_Part]:
    """At any depth: in subgraphs, functions and attributes too."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto):
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from parts_of(part, kind)


def _beside(model: Path, location: str) -> Path:
    """A link may lead elsewhere only if the model's own file does, as in a hub's cache."""
    file = model.parent / location.replace("\0", "")
    folders = model.parent.resolve(), model.resolve().parent
    if not (file.is_file() and any(map(file.resolve().is_relative_to, folders))):
        raise _damaged_weights(str(model), location)
    return file


def _damaged_weights(label: str, location: str) -> BadInput:
    return BadInput(
        f"{label}: its weights file {location!r} is missing, truncated or outside its folder; "
        "put the whole file beside the model"
    )


def _entries_of(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _location_of(tensor: onnx.TensorProto) -> str:
    return _entries_of(tensor).get("location", "")


def _extent_of(tensor: onnx.TensorProto, file: Path, label: str) -> tuple[int, int]:
    entries = _entries_of(tensor)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0))
        length = length or _whole_bytes(tensor)
    except (ValueError, KeyError):
        offset = length = -1
    if min(offset, length) < 0 or offset + length > file.stat().st_size:
        raise _damaged_weights(label, _location_of(tensor))
    return offset, length


def _element_of(tensor: onnx.TensorProto) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))


def _whole_bytes(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * _element_of(tensor).itemsize


def _is_large(tensor: onnx.TensorProto) -> bool:
    """And can be mapped as it is, which types of under a byte cannot."""
    is_known = tensor.data_type in onnx.helper.get_all_tensor_dtypes()
    return is_known and _reference_of(tensor)[2] == _whole_bytes(tensor) >= _SMALLEST_LEFT_OUT


def _reference_of(tensor: onnx.TensorProto) -> tuple[str, int, int]:
    entries = _entries_of(tensor)
    return entries["location"], int(entries["offset"]), int(entries["length"])


def _refer(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> onnx.TensorProto:
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _parse(path: Path, label: str) -> onnx.ModelProto:
    size, ends_early = path.stat().st_size, True
    with path.open("rb") as file:
        starts_well = file.read(1) == _IR_VERSION_TAG
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                model = onnx.load_model_from_string(_without_weights(data, 0, size, _TO_A_WEIGHT))
            if model.HasField("graph") and model.opset_import:
                return model
        except (ValueError, DecodeError) as error:
            ends_early = isinstance(error, EndsEarly)
    if ends_early and starts_well:
        raise BadInput(
            f"{label} is truncated: it ends after {size:,} bytes, before the model does; "
            "copy or download it again"
        )
    raise BadInput(f"{label} is not an ONNX model, or is damaged; export or download it again")


def _without_weights(data: mmap.mmap, start: int, end: int, route: tuple[int, ...]) -> bytes:
    """A message, with a reference in place of the data of each large tensor along the route."""
    parts, reference = [], b""
    for field in fields_of(data, start, end):
        is_large = field.end - field.value_start >= _SMALLEST_LEFT_OUT
        if is_large and route and field.number == route[0]:
            inner = _without_weights(data, field.value_start, field.end, route[1:])
            parts.append(sized_field(field.number, inner))
        elif is_large and not route and field.number == onnx.TensorProto.RAW_DATA_FIELD_NUMBER:
            extent = field.value_start, field.end - field.value_start
            reference = _refer(onnx.TensorProto(), _OWN_FILE, *extent).SerializeToString()
        else:
            parts.append(data[field.start : field.end])
    # Last, so that it overrides whatever else the tensor says of where its data is.
    return b"".join([*parts, reference])


def describe(node: onnx.NodeProto) -> str:
    if node.name:
        return f"{node.op_type} node '{node.name}'"
    return f"{node.op_type} node that gives '{next(filter(None, node.output), '')}'"
