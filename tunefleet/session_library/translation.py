"""Turns `main`, as TVM has lowered it for its own virtual machine, into a session's program."""

import re
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax, tirx

from tunefleet.compiler.host_tensors import as_array
from tunefleet.core.model_interface import Interface
from tunefleet.session_library.program import WEIGHTS, Program

Held = int | list["Held"]
"""A value's number. Tuples exist only here, as lists."""

_ACTIONS = {
    "relax.run.nonzero": "nonzero",
    "relax.run.shape_to_tensor": "to_tensor",
    "session.check_indices": "check_indices",
    "vm.builtin.alloc_shape_heap": "new_heap",
    "vm.builtin.make_prim_value": "make_integer",
    "vm.builtin.make_shape": "make_shape",
    "vm.builtin.match_prim_value": "match_integer",
    "vm.builtin.match_shape": "match_shape",
    "vm.builtin.reshape": "reshape",
    "vm.builtin.tensor_to_shape": "shape_in",
}
_NEEDLESS = re.compile(
    r"vm\.builtin\.(check_\w+_info|null_value)|relax\.(vm\.kill_object|null_value)"
)
"""Each kernel checks its own arguments, and memory is kept from one run to the next."""
_SYMBOL = re.compile(r"\w+", re.ASCII)


def translate(main: Any, interface: Interface) -> Program:
    """`main` takes the inputs, and then the weights."""
    translator = _Translator(program := Program())
    values = [program.variable() for _ in interface.inputs]
    values += [translator.view(WEIGHTS, w.offset, w.shape, w.dtype) for w in interface.weights]
    translator.held.update(zip(main.params, values, strict=True))
    translator.checked.update(main.params)
    result = translator.tensors_in(translator.value(main.body), main.body.ty)
    by_output = result if isinstance(result, list) and len(interface.outputs) > 1 else [result]
    program.results = [(n, value) for n, held in enumerate(by_output) for value in _flat(held)]
    return program


class _Translator:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.held: dict[Any, Held] = {}
        self.checked: set[Any] = set()
        """The variables whose shapes the session knows to be right."""

    def value(self, expression: Any) -> Held:
        program = self._program
        match expression:
            case relax.Var():
                return self.held[expression]
            case relax.SeqExpr():
                for block in expression.blocks:
                    for binding in block.bindings:
                        self.held[binding.var] = self.value(binding.value)
                return self.value(expression.body)
            case relax.Call():
                return self._call(expression)
            case relax.If():
                return self._branch(expression)
            case relax.Tuple():
                return [self.value(each) for each in expression.fields]
            case relax.TupleGetItem():
                whole = self.value(expression.tuple_value)
                assert isinstance(whole, list)
                return whole[int(expression.index)]
            case relax.ShapeExpr():
                return program.shape([int(size) for size in expression.values])
            case tirx.IntImm():
                return program.integer(int(expression.value))
            case tirx.FloatImm():
                return program.number(float(expression.value))
            case tvm.ir.StringImm():
                return program.text(str(expression.value))
            case tvm.ir.GenericConst() if isinstance(expression.value, tvm.runtime.Tensor):
                array = as_array(expression.value)
                return self.view(program.memory(array.tobytes()), 0, array.shape, str(array.dtype))
        raise ValueError(f"a session cannot compute a {type(expression).__name__}")

    def view(self, memory: int, offset: int, shape: tuple[int, ...], dtype: str) -> int:
        program = self._program
        return program.add(
            "view", memory, program.integer(offset), program.shape(shape), program.type(dtype)
        )

    def tensors_in(self, held: Held, kind: Any) -> Held:
        """To ONNX, a shape or a size is a tensor too."""
        if isinstance(held, list):
            return [self.tensors_in(*each) for each in zip(held, kind.fields, strict=True)]
        return held if isinstance(kind, relax.TensorType) else self._program.add("to_tensor", held)

    def _call(self, call: Any) -> Held:
        program, name, arguments = self._program, _name_of(call.op), list(call.args)
        if name == "relax.call_builtin_with_ctx":
            name, arguments = _name_of(arguments[0]), list(arguments[1].fields)
        if _NEEDLESS.fullmatch(name):
            return program.none()
        if name.startswith("vm.builtin.match_"):
            # TVM's account of the place means nothing to whoever runs the model.
            arguments.pop()
            if arguments[0] in self.checked:
                return program.none()
        match name:
            case "relax.vm.alloc_storage":
                return program.add("allocate", *self._each(arguments[:1]))
            case "relax.vm.alloc_tensor":
                element = program.type(str(arguments[3].value))
                return program.add("view", *self._each(arguments[:3]), element)
            case "vm.builtin.shape_of":
                return self.value(arguments[0])
            case "relax.run.unique":
                return self._unique(arguments)
            case _ if name in _ACTIONS:
                return program.add(_ACTIONS[name], *self._each(arguments))
            case _ if _SYMBOL.fullmatch(name):
                return program.call(name, self._each(arguments))
        raise ValueError(f"a session cannot call {name}")

    def _each(self, expressions: list[Any]) -> list[int]:
        return [value for each in expressions for value in _flat(self.value(each))]

    def _unique(self, arguments: list[Any]) -> Held:
        slices = self._program.add("unique", *self._each(arguments))
        others = [self._program.variable() for _ in range(3)]
        wanted: list[Held] = [
            n for n, flag in zip(others, arguments[2:], strict=False) if flag.value
        ]
        return [slices, *wanted] if wanted else slices

    def _branch(self, branch: Any) -> Held:
        program = self._program
        program.add("jump_unless", *self._each([branch.cond]))
        to_else = program.steps[-1]
        result = self._copy(self.value(branch.true_branch))
        program.add("jump_unless", program.integer(0))
        to_end = program.steps[-1]
        to_else.operands.append(program.integer(len(program.steps)))
        for value, into in zip(self._each([branch.false_branch]), _flat(result), strict=True):
            program.add("copy", value, into=into)
        to_end.operands.append(program.integer(len(program.steps)))
        return result

    def _copy(self, held: Held) -> Held:
        if isinstance(held, list):
            return [self._copy(each) for each in held]
        return self._program.add("copy", held)


def _name_of(function: Any) -> str:
    if isinstance(function, relax.ExternFunc):
        return str(function.global_symbol)
    return str(function.name if isinstance(function, tvm.ir.Op) else function.name_hint)


def _flat(held: Held) -> Iterator[int]:
    if isinstance(held, list):
        for each in held:
            yield from _flat(each)
    else:
        yield held
