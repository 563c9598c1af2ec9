"""A model as the tables of `c/program.h`, and their C source."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field

import tvm

from tunefleet.core.model_program import Port, Program
from tunefleet.session_library.instructions import Feature

WEIGHTS = 0
"""The value that holds their address. The inputs follow it."""

_UNSET = "{0}"


@dataclass
class Step:
    action: str
    result: int
    operands: list[int]


@dataclass
class Tables:
    """Its methods return the numbers of values."""

    steps: list[Step] = field(default_factory=list)
    results: list[tuple[int, int]] = field(default_factory=list)
    """The number of an output, and its value. A sequence has several."""
    generators: int = 0
    _kernels: dict[str, None] = field(default_factory=dict)
    _values: list[str] = field(default_factory=lambda: [_UNSET])
    _constants: dict[str, int] = field(default_factory=dict)

    def variable(self) -> int:
        self._values.append(_UNSET)
        return len(self._values) - 1

    def add(self, action: str, *operands: int, into: int | None = None) -> int:
        result = self.variable() if into is None else into
        self.steps.append(Step(action, result, list(operands)))
        return result

    def kernel(self, symbol: str) -> int:
        self._kernels[symbol] = None
        return self._constant(f"POINTER, .pointer = __tvm_ffi_{symbol}")

    def integer(self, value: int) -> int:
        return self._constant(f"INTEGER, .integer = (int64_t){value % 2**64}u")

    def text(self, value: str) -> int:
        return self._constant(f"TEXT, .text = {_c_string(value.encode())}")

    def type(self, dtype: str) -> int:
        element = tvm.DataType(dtype)
        return self._constant(f"TYPE, .type = {{{int(element.type_code)}, {element.bits}, 1}}")

    def source(
        self, program: Program, weights: tuple[int, bytes], features: Iterable[Feature], cores: int
    ) -> str:
        """`weights` are the size and the stamp of their file."""
        steps, operands = [], list[int]()
        for step in self.steps:
            steps.append(_braced(step.action, step.result, len(operands), len(step.operands)))
            operands += step.operands
        needed = [_braced(_c_string(each.name.encode()), *astuple(each)[1:]) for each in features]
        fields = {
            "values": _c_array("const Value", self._values),
            "steps": _c_array("const Step", steps),
            "operands": _c_array("const int32_t", operands),
            "results": _c_array("const Result", [_braced(*each) for each in self.results]),
            "caches": _c_array("const Cache", [_braced(*dict(c).values()) for c in program.caches]),
            "value_count": len(self._values),
            "step_count": len(steps),
            "result_count": len(self.results),
            "cache_count": len(program.caches),
            "generator_count": self.generators,
            "most_operands": max((len(step.operands) for step in self.steps), default=0),
            "inputs": _ports(program.inputs),
            "outputs": _ports(program.outputs),
            "features": _c_array("const Feature", [*needed, _UNSET]),
            "tuned_cores": cores,
            "weights_bytes": weights[0],
            "stamp": _c_string(weights[1]),
        }
        lines = [
            '#include "program.h"',
            *(f"Kernel __tvm_ffi_{symbol};" for symbol in self._kernels),
            *(f"Action {name};" for name in sorted({step.action for step in self.steps})),
            f"const char metadata_json[] = {_c_string(json.dumps(program.metadata).encode())};",
            f"const Program program = {_braced(*(f'.{k} = {v}' for k, v in fields.items()))};",
        ]
        return "\n".join(lines)

    def _constant(self, fields: str) -> int:
        if fields not in self._constants:
            self._constants[fields] = len(self._values)
            self._values.append(_braced(fields))
        return self._constants[fields]


def _ports(ports: Sequence[Port]) -> str:
    items = [
        _braced(
            _c_string(port.name.encode()),
            _c_string(port.dtype.encode()),
            -1 if port.shape is None else len(port.shape),
            _c_array("const int64_t", [-1 if n is None else n for n in port.shape or ()]),
        )
        for port in ports
    ]
    return _braced(len(items), _c_array("const tunefleet_tensor", items))


def _braced(*parts: object) -> str:
    return "{" + ",\n".join(map(str, parts)) + "}"


def _c_array(element: str, items: Sequence[object]) -> str:
    return f"({element}[]){_braced(*items or [0])}"


def _c_string(content: bytes) -> str:
    """Every byte is escaped, so that no name in a model can be read as code."""
    return '"' + "".join(f"\\x{byte:02x}" for byte in content) + '"'
