"""Checks what users send against a model, and words each problem with its remedy."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tunefleet.core.limits import MAX_NESTING
from tunefleet.errors import BadInput, suggest

NO_TARGETS = (
    "the target comes from the device, so give the job a 'device' instead: cpu, cuda, "
    "or a class from `tunefleet devices`"
)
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
    if _nesting(data) > MAX_NESTING:
        raise BadInput(f"it is nested too deeply: the limit is {MAX_NESTING} levels")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise BadInput("; ".join(map(describe_problem, error.errors()[:5]))) from None


def describe_problem(problem: Mapping[str, Any]) -> str:
    """One of Pydantic's errors, as `where: what`."""
    where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
    if problem["type"] == "missing":
        what = "this field is required"
    elif problem["type"] == "value_error":
        what = str(problem["ctx"]["error"])
    else:
        message = problem["msg"].removeprefix("Input ")
        what = f"{message[0].lower()}{message[1:]} (got {repr(problem['input'])[:60]})"
    return f"{where.lstrip('.')}: {what}" if where else what


def _nesting(data: object) -> int:
    """Counted to just past the limit, and by identity, since YAML can repeat a list or loop."""
    depth, level = 0, [data]
    while depth <= MAX_NESTING and (
        containers := {id(each): each for each in level if isinstance(each, dict | list)}.values()
    ):
        depth += 1
        level = [
            x for each in containers for x in (each.values() if isinstance(each, dict) else each)
        ]
    return depth
