"""Reads TVMScript and IR JSON into named TIR functions. Both can run code."""

import __future__

import re
import sys
import tempfile
import textwrap
import traceback
import types
from collections import Counter
from pathlib import Path

import tvm
from tvm import tirx

from tunefleet.compiler import advice
from tunefleet.compiler.bindings import kernel_calls
from tunefleet.compiler.patches import custom_types, private_names
from tunefleet.errors import BadInput

_MODULE = "workload"
_OLD_SPELLINGS = {
    r"\bT\.block\(": "T.block is now T.sblock",
    r"@T\.prim_func\s*$": "write @T.prim_func(s_tir=True)",
    r"import tir as|tvm\.tir\b": "tir is now tirx, as in `from tvm.script import tirx as T`",
    r"[Tt]arget\(\s*.\w+ +-": "target strings are gone; leave it out, as the device sets it",
}

Functions = list[tuple[str, tirx.PrimFunc, int]]
"""Each with its name, and how often its module's Relax functions call it."""


def read_script(source: str, label: str) -> Functions:
    """Run a Python file, or TVM's printed form, and collect the functions that it defines."""
    custom_types.require_known(source, label)
    source = custom_types.with_widths(source)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{_MODULE}.py")
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        try:
            try:
                namespace = _execute(path, flags=0)
            except (NameError, AssertionError):
                # Printed signatures name symbolic dimensions in ways that only TVM can evaluate.
                namespace = _execute(path, flags=__future__.annotations.compiler_flag)
        except (Exception, SystemExit) as error:
            raise BadInput.about("tvmscript", _explain(error, path, source, label)) from None
    functions: Functions = []
    for name, value in namespace.items():
        for found in _functions_in(name, value):
            if not any(found[1].same_as(function) for _, function, _ in functions):
                functions.append(found)
    if not functions:
        raise BadInput.about(
            "tvmscript",
            f"{label}: no TIR function is defined at the top level; "
            "decorate one with @T.prim_func(s_tir=True)",
        )
    return functions


def read_ir_json(text: str, label: str) -> Functions:
    custom_types.require_known(text, label)
    try:
        loaded = tvm.ir.load_json(custom_types.with_widths(text))
    except Exception as error:
        cause = str(error).strip().splitlines()[0][:300]
        raise BadInput(
            f"{label}: this is not IR that TVM {tvm.__version__} can load ({cause}); "
            "write it with tvm.ir.save_json in that version"
        ) from None
    functions = _functions_in("main", loaded)
    if not functions:
        raise BadInput(f"{label}: it holds no TIR function; save a PrimFunc or an IRModule of them")
    return functions


def _execute(path: Path, flags: int) -> dict[str, object]:
    # TVM's parser finds a function's source through its module and file.
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    vars(module).update(private_names.script_globals(), __file__=str(path))
    exec(compile(path.read_bytes(), path, "exec", flags, dont_inherit=True), vars(module))
    return vars(module)


def _functions_in(name: str, value: object) -> Functions:
    if isinstance(value, tirx.PrimFunc):
        symbol = value.attrs.get("global_symbol", "main") if name == "main" else name
        return [(str(symbol), value, 1)]
    if isinstance(value, tvm.IRModule):
        members = ((str(key.name_hint), member) for key, member in value.functions_items())
        calls = Counter(kernel_calls(value))
        return [(key, f, calls[key] or 1) for key, f in members if isinstance(f, tirx.PrimFunc)]
    return []


def _explain(error: BaseException, path: Path, source: str, label: str) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    line = frames[-1].lineno if frames else None
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):
        line, cause = error.lineno, error.msg
    elif advised := advice.on_local_variable(error, source):
        line, cause = advised
    elif located := re.search(r"error: (.*?)\n --> .*?:(\d+):\d+", str(error), re.DOTALL):
        line, cause = int(located[2]), located[1].replace("\n\nTraceback:", "")
    lines = source.splitlines()
    message = f"{label}: {cause.strip()[:1000]}"
    if line is not None and 0 < line <= len(lines):
        message = f"{label}, line {line}: {cause.strip()[:1000]}\n    {lines[line - 1].strip()}"
    hints = [hint for old, hint in _OLD_SPELLINGS.items() if re.search(old, source, re.MULTILINE)]
    return f"{message}\nIn TVM {tvm.__version__}: {'; '.join(hints)}" if hints else message
