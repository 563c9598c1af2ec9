"""Checks what users send against a model, and words each problem with its remedy."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tunefleet.core.limits import MAX_NESTING
from tunefleet.errors import BadInput, Cause, suggest

NO_TARGETS = (
    "the target comes from the device, so give the job a 'device' instead: cpu, cuda, "
    "or a class from `tunefleet devices`"
)
_HALF_OF_A_PAIR = re.compile("[\ud800-\udfff]")
_Model = TypeVar("_Model", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        """Pydantic's own refusal could not suggest the nearest name."""
        for name in data if isinstance(data, Mapping) else ():
            if name == "target":
                raise ValueError(f"unknown field 'target' ({NO_TARGETS})")
            if name not in cls.model_fields:
                raise ValueError(f"unknown field '{name}' ({suggest(str(name), cls.model_fields)})")
        return data


def parse(model: type[_Model], data: object) -> _Model:
    for depth, level in enumerate(_levels(data), start=1):
        if depth > MAX_NESTING:
            raise BadInput(f"it is nested too deeply: the limit is {MAX_NESTING} levels")
        _require_text(level)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = error.errors()[:5]
        message = "; ".join(map(describe_problem, problems))
        raise BadInput.of(list(map(_cause_of, problems)), message) from None


def describe_problem(problem: Mapping[str, Any]) -> str:
    """One of Pydantic's errors, as `where: what`."""
    where, what = _cause_of(problem)
    return f"{where}: {what}" if where else what


def _cause_of(problem: Mapping[str, Any]) -> Cause:
    where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
    if problem["type"] == "missing":
        what = "this field is required"
    elif problem["type"] == "value_error":
        what = str(problem["ctx"]["error"])
    else:
        message = problem["msg"].removeprefix("Input ")
        what = f"{message[0].lower()}{message[1:]} (got {repr(problem['input'])[:60]})"
    return Cause(where.lstrip("."), what)


def _levels(data: object) -> Iterator[list[object]]:
    """The keys and values at each depth. By identity, since YAML can repeat a list or loop."""
    level = [data]
    while containers := {id(each): each for each in level if isinstance(each, dict | list)}:
        level = [
            part
            for each in containers.values()
            for part in (chain(each, each.values()) if isinstance(each, dict) else each)
        ]
        yield level


def _require_text(values: list[object]) -> None:
    """JSON can escape half of a surrogate pair, which no answer could then repeat."""
    for value in values:
        if isinstance(value, str) and (half := _HALF_OF_A_PAIR.search(value)):
            raise BadInput(
                f"{value[max(half.start() - 30, 0) : half.end()]!a} is not text: "
                "its last character is half of a surrogate pair; remove that"
            )
