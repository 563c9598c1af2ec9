"""Lists what programs may rely on. As a script, it prints the part that needs no server.

It must run in every release's environment, so it imports only what they all have.
"""

import importlib
import inspect
import json

import typer
from pydantic_settings import BaseSettings

import tunefleet
from tunefleet.cli.main import app

_SPECIAL = ("__enter__", "__exit__", "__len__")


def of_package():
    named = {f"tunefleet.{name}": getattr(tunefleet, name) for name in tunefleet.__all__}
    for module in ("errors", "plugins", "plugins.declarations", "kernel"):
        for name, value in vars(importlib.import_module(f"tunefleet.{module}")).items():
            is_ours = inspect.isclass(value) and value.__module__.startswith("tunefleet")
            if is_ours and (module != "kernel" or name == "Argument"):
                named[f"tunefleet.{module}.{name}"] = value
    (settings,) = (each for each in BaseSettings.__subclasses__() if each.__name__ == "Settings")
    return [
        *(line for name, value in named.items() for line in _python(name, value)),
        *_commands("tunefleet", typer.main.get_command(app)),
        *(f"TUNEFLEET_{name.upper()}" for name in settings.model_fields),
    ]


def of_api(description):
    """Each route with its parameters, and each object with its fields and their choices."""
    for path, methods in description["paths"].items():
        for method, route in methods.items():
            yield f"{method.upper()} {path}"
            yield from (f"{method.upper()} {path} {p['name']}" for p in route.get("parameters", ()))
    for name, schema in description["components"]["schemas"].items():
        for field, kind in schema.get("properties", {}).items():
            yield f"{name}.{field}"
            choices = (c for each in kind.get("anyOf", [kind]) for c in each.get("enum", ()))
            yield from (f"{name}.{field} = {choice}" for choice in choices)


def _python(name, value):
    yield name
    # TVM wraps a class that derives from one of its own.
    value = getattr(value, "_cls", value)
    if not inspect.isclass(value):
        yield from _parameters(name, value)
        return
    for owner in (each for each in value.__mro__ if each.__module__.startswith("tunefleet")):
        if issubclass(value, Exception):
            yield f"{name} is a {owner.__name__}"
        for member, function in vars(owner).items():
            if member in _SPECIAL or not member.startswith(("_", "model_")):
                yield f"{name}.{member}"
                yield from _parameters(f"{name}.{member}", function)
    yield from _parameters(name, value.__init__)
    yield from (f"{name}.{field}" for field in getattr(value, "model_fields", ()))


def _parameters(name, function):
    """A line for each way in which a caller may pass, or leave out, each of them."""
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    for position, each in enumerate(p for p in parameters.values() if p.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name}({position}: {each.name})"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{name}({each.name}=)"
        if each.default is not each.empty:
            yield f"{name}(without {each.name})"


def _commands(name, command):
    yield name
    yield from (f"{name} {flag}" for p in command.params for flag in p.opts if flag[0] == "-")
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


if __name__ == "__main__":
    print(json.dumps(of_package()))
