"""Reads ONNX files. Only a client follows a path in one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from tunefleet.core.limits import MAX_UPLOAD_BYTES
from tunefleet.errors import BadInput, TooLarge

_Part = TypeVar("_Part", bound=Message)

_IR_VERSION_TAG = b"\x08"
_NUMBER, _SIZED = 0, 2


def read_model(content: bytes, label: str) -> onnx.ModelProto:
    """Refuses external weights: on a server, their paths would name the server's own files."""
    model = _parse(content, label)
    if any(map(uses_external_data, parts_of(model, onnx.TensorProto))):
        raise BadInput(
            f"{label}: its weights are in other files; send it with `tunefleet tune`, or put them "
            "inside first with onnx.save(onnx.load(FILE), NEW_FILE)"
        )
    return model


def with_weights_inside(content: bytes, path: Path) -> bytes:
    model = _parse(content, str(path))
    size = len(content)
    outside = list(filter(uses_external_data, parts_of(model, onnx.TensorProto)))
    for tensor in outside:
        size += _load_weights(tensor, path)
        if size > MAX_UPLOAD_BYTES:
            break
    if size > MAX_UPLOAD_BYTES:
        raise TooLarge(
            f"{path} and its weights take over {MAX_UPLOAD_BYTES >> 20} MiB, which is the limit; "
            "tune a part of it, cut out with onnx.utils.extract_model"
        )
    return model.SerializeToString() if outside else content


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


def _load_weights(tensor: onnx.TensorProto, path: Path) -> int:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    try:
        load_external_data_for_tensor(tensor, str(path.parent))
        onnx.numpy_helper.to_array(_inside(tensor))
    except Exception as error:
        raise BadInput(
            f"{path}: its weights file '{location}' is missing, truncated or outside its folder "
            f"({error}); put the whole file beside the model"
        ) from None
    return len(tensor.raw_data)


def _inside(tensor: onnx.TensorProto) -> onnx.TensorProto:
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return tensor


def _parse(content: bytes, label: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
        if model.HasField("graph") and model.opset_import:
            return model
        ends_early = True
    except DecodeError:
        ends_early = _runs_past_its_end(content)
    if ends_early and content.startswith(_IR_VERSION_TAG):
        raise BadInput(
            f"{label} is truncated: it ends after {len(content):,} bytes, before the model does; "
            "copy or download it again"
        )
    raise BadInput(f"{label} is not an ONNX model, or is damaged; export or download it again")


def _runs_past_its_end(content: bytes) -> bool:
    """Steps over the outermost protobuf fields, of which a model has a dozen or so."""
    position = 0
    try:
        while position < len(content):
            tag, position = _varint(content, position)
            if tag & 7 not in (_NUMBER, _SIZED):
                return False
            number, position = _varint(content, position)
            position += number if tag & 7 == _SIZED else 0
    except IndexError:
        return True
    return position > len(content)


def _varint(content: bytes, start: int) -> tuple[int, int]:
    end = next((n for n in range(start, start + 10) if content[n] < 0x80), start + 9) + 1
    return sum((byte & 0x7F) << 7 * n for n, byte in enumerate(content[start:end])), end
