"""Reads users' text, JSON and YAML, however their editors saved it."""

import codecs
import itertools
import json
from collections.abc import Hashable, Iterable
from typing import Any

import yaml

from tunefleet.errors import BadInput, TooLarge


def decode(content: bytes, label: str) -> str:
    """UTF-8, or UTF-16 with its byte-order mark, as Windows writes it. Line ends become LF."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{label}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(text: str, label: str, max_objects: int | None = None) -> Any:
    """A small object takes many times its text's memory, so a server should limit their number."""
    numbers = itertools.count(1)

    def as_mapping(pairs: Iterable[tuple[Hashable, Any]]) -> dict[Any, Any]:
        if max_objects is not None and next(numbers) > max_objects:
            raise TooLarge(f"{label} has over {max_objects:,} JSON objects; split it")
        return _without_repeats(pairs, label)

    try:
        return json.loads(text, object_pairs_hook=as_mapping)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{label}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
        ) from None
    except (RecursionError, ValueError):
        raise BadInput(f"{label}: the JSON is nested too deeply, or has a huge number") from None


def read_yaml(text: str, label: str) -> Any:
    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            _without_repeats(((key, None) for key in keys), label)
            return super().construct_mapping(node, deep)

    # A name such as 2026-01-31 is text here.
    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{label}{line}: not valid YAML ({error.problem})") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{label}: not valid YAML ({str(error).splitlines()[0]})") from None


def _without_repeats(pairs: Iterable[tuple[Hashable, Any]], label: str) -> dict[Any, Any]:
    """Both formats' parsers would silently keep the last."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise BadInput(f"{label}: '{key}' is given twice; remove one")
        mapping[key] = value
    return mapping
