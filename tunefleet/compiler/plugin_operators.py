"""Turns a workload that names a plugin's operator into one function for each implementation."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import tvm
from pydantic import TypeAdapter, ValidationError
from tvm import te, tirx

from tunefleet.compiler.extensions import PluginError, blaming, supplied
from tunefleet.compiler.operators import build_operator
from tunefleet.core import catalog, dtypes
from tunefleet.errors import BadInput, PluginFailed, suggest
from tunefleet.protocol.spec import WorkloadSpec

_OWN_IMPLEMENTATION = "catalog"
_PLAIN_TYPES = {kind.__name__: kind for kind in (bool, int, float, str)}


def implementations_of(workload: WorkloadSpec) -> tuple[dict[str, tirx.PrimFunc], dict[str, Any]]:
    """By name, with the parameters as they were read."""
    name = (workload.op or "").lower()
    supplied_ones = supplied.operators.get(name, {})
    found = {}
    if name in catalog.OPERATORS:
        least = {key: min(sizes) for key, sizes in workload.open_sizes.items()}
        if least and (supplied_ones or name in supplied.references):
            raise BadInput(
                f"{name}: with a plugin for it, give its sizes as parameters, not as dims"
            )
        call = catalog.resolve(name, workload.params | least, workload.dtype)
        found[_OWN_IMPLEMENTATION] = build_operator(call, least)
        params = {**call.params, "dtype": call.dtype}
    elif not supplied_ones:
        known = {**catalog.OPERATORS, **supplied.operators}
        raise BadInput(f"unknown operator '{workload.op}' ({suggest(name, known)})")
    else:
        params = _read_parameters(name, next(iter(supplied_ones.values())), workload)
    for label, implementation in supplied_ones.items():
        try:
            with blaming(f"implementation '{label}' of {name}"):
                found[label] = _as_function(implementation(**taken_by(implementation, params)))
        except PluginError as error:
            raise PluginFailed(str(error)) from None
    return found, {key: value for key, value in params.items() if isinstance(value, catalog.Value)}


def taken_by(function: Callable[..., Any], params: Mapping[str, Any]) -> dict[str, Any]:
    declared = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in declared.values())
    return {name: value for name, value in params.items() if takes_all or name in declared}


def _read_parameters(
    name: str, first: Callable[..., Any], workload: WorkloadSpec
) -> dict[str, Any]:
    """By the first implementation's annotations, or its defaults' types; otherwise as integers."""
    declared = {
        key: each
        for key, each in inspect.signature(first).parameters.items()
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    given: dict[str, Any] = dict(workload.params)
    if workload.dtype is not None:
        datatype = supplied.datatypes.get(workload.dtype) or supplied.datatype_of(workload.dtype)
        given["dtype"] = datatype.dtype if datatype else dtypes.canonical(workload.dtype)
    for key in given.keys() - declared.keys():
        raise BadInput(f"{name}: unknown parameter '{key}' ({suggest(key, declared)})")
    params = {}
    for key, parameter in declared.items():
        has_default = parameter.default is not parameter.empty
        if key == "dtype":
            params[key] = given.get(key, parameter.default if has_default else "float32")
        elif key in given:
            kind = parameter.annotation
            # Under `from __future__ import annotations` it is text.
            kind = _PLAIN_TYPES.get(kind, parameter.empty) if isinstance(kind, str) else kind
            if kind is parameter.empty:
                is_plain = has_default and isinstance(parameter.default, catalog.Value)
                kind = type(parameter.default) if is_plain else int
            try:
                params[key] = TypeAdapter(kind).validate_python(given[key])
            except ValidationError as error:
                cause = error.errors()[0]["msg"].lower()
                raise BadInput(f"{name}: parameter '{key}' is {given[key]!r}; {cause}") from None
        elif has_default:
            params[key] = parameter.default
        else:
            raise BadInput(f"{name}: parameter '{key}' is missing (it takes {', '.join(declared)})")
    return params


def _as_function(made: Any) -> tirx.PrimFunc:
    if isinstance(made, tvm.IRModule) and len(made.functions) == 1:
        (made,) = made.functions.values()
    if isinstance(made, tirx.PrimFunc):
        return made
    if isinstance(made, list | tuple) and all(isinstance(each, te.Tensor) for each in made):
        return te.create_prim_func(list(made))
    raise TypeError(f"it returned {type(made).__name__}; return a PrimFunc, or a list of tensors")
