"""Writes a program whose kernels are all chosen as a Relax module, where Relax can say it."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm_ffi import structural_equal

from tunefleet.compiler import bindings
from tunefleet.compiler.host_tensors import as_tensor, can_share
from tunefleet.compiler.unscheduled import with_empty_sums
from tunefleet.core.model_program import (
    RESHAPE,
    Action,
    Block,
    Branch,
    Call,
    Extents,
    Operation,
    Polynomial,
    Read,
    Step,
    steps_in,
    symbol_in,
)
from tunefleet.core.tensors import Array
from tunefleet.models.resolution import Resolved

_OPERATIONS: dict[Operation, Callable[[Any, Any], Any]] = {
    "floordiv": lambda a, b: tirx.Select(
        tirx.EQ(b, _number(0)), _number(0), a // tirx.Select(tirx.EQ(b, _number(0)), _number(1), b)
    ),
    "min": tirx.min,
    "max": tirx.max,
    "broadcast": lambda a, b: tirx.Select(tirx.EQ(a, _number(1)), b, a),
}


def module_for(resolved: Resolved) -> tvm.IRModule:
    """Its weights are constants, in mapped files."""
    program, functions = resolved.program, tvm.IRModule()
    for step in steps_in(program.main):
        if isinstance(step, Call) and (name := step.use.function) not in functions:
            function = tvm.ir.load_json(program.functions[name].module_json)["main"]
            bindings.add_kernel(functions, name, _with_outputs_last(function, step))
    return relax.transform.ConvertToDataflow(1)(_Writer(resolved, functions).module())


def constant_of(array: Array) -> Any:
    if array.size and array.ndim and can_share(array):
        return relax.const(as_tensor(array))
    return relax.const(np.array(array, order="C"), str(array.dtype))


class _Writer:
    def __init__(self, resolved: Resolved, functions: tvm.IRModule) -> None:
        self._program, self._constants = resolved.program, resolved.constants
        self._builder, self._functions = relax.BlockBuilder(functions), functions
        self._values: dict[int, Any] = {}
        self._symbols: dict[int, Any] = {}

    def module(self) -> tvm.IRModule:
        program = self._program
        for x, port in zip(program.main.parameters, program.inputs, strict=True):
            self._name_sizes_of(x)
            self._values[x] = relax.Var(port.name, self._type(x))
        with self._builder.function("main", [*self._values.values()]):
            results = [*zip(program.result_ports, self._block(program.main), strict=True)]
            outputs = [
                relax.Tuple(own) if port.shape is None else own[0]
                for number, port in enumerate(program.outputs)
                for own in [[value for n, value in results if n == number]]
            ]
            self._builder.emit_func_output(
                outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)
            )
        return self._builder.get()

    def _block(self, block: Block) -> list[Any]:
        for step in block.steps:
            self._step(step)
        return [*map(self._tensor, block.results)]

    def _step(self, step: Step) -> None:
        emit = self._builder.emit
        match step:
            case Call():
                shapes, count = step.use.shapes, len(step.inputs)
                given = [
                    *map(self._viewed, step.inputs, shapes),
                    *(relax.prim_value(n.astype("int32")) for n in self._sizes(step.use.sizes)),
                ]
                kinds = [*map(self._type, step.outputs, shapes[count:])]
                kernel = self._functions.get_global_var(step.use.function)
                made = emit(relax.call_tir(kernel, given, kinds))
                parts = [made] if len(kinds) == 1 else [emit(made[n]) for n in range(len(kinds))]
                self._values |= zip(step.outputs, parts, strict=True)
            case Read():
                flat = relax.op.astype(self._viewed(step.inputs[0], None), "int64")
                one = relax.op.strided_slice(flat, [0], [step.position], [step.position + 1])
                symbol = self._symbols[step.size] = tirx.Var("size", "int64")
                bounded = relax.op.clip(one, -(2**31 - 1), 2**31 - 1)
                shape = emit(relax.op.tensor_to_shape(emit(bounded)))
                self._builder.match_cast(shape, relax.ShapeType([symbol]))
            case Branch():
                flag = emit(self._viewed(step.inputs[0], ()))
                self._learn(step.outputs, emit(relax.If(flag, *map(self._side, step.blocks))))
            case Action() if step.name == RESHAPE:
                self._values[step.outputs[0]] = self._viewed(
                    step.inputs[0], self._program.tensors[step.outputs[0]].shape
                )
            case Action() if step.outputs:
                self._learn(step.outputs, emit(self._acted(step)))

    def _acted(self, action: Action) -> Any:
        x, numbers = self._tensor(action.inputs[0]), [*map(self._program.usual, action.sizes)]
        if action.name == "top_k":
            return relax.op.topk(x, numbers[1], numbers[0], "both", bool(numbers[2]), "int64")
        if action.name == "unique":
            return relax.op.unique(x, bool(numbers[1]), True, True, True, numbers[0])
        return relax.Tuple([self._builder.emit(relax.op.nonzero(x))])

    def _side(self, block: Block) -> Any:
        with self._own_block() as blocks:
            results = self._builder.emit(relax.Tuple(self._block(block)))
        return relax.SeqExpr(blocks, results)

    @contextmanager
    def _own_block(self) -> Iterator[list[Any]]:
        self._builder._begin_binding_block()
        yield (blocks := list[Any]())
        blocks.append(self._builder._end_block())

    def _learn(self, tensors: Sequence[int], results: Any) -> None:
        """They tell the sizes that nothing has told yet."""
        for n, x in enumerate(tensors):
            self._name_sizes_of(x)
            self._values[x] = self._builder.match_cast(
                self._builder.emit(results[n]), self._type(x)
            )

    def _name_sizes_of(self, x: int) -> None:
        for number in map(symbol_in, self._program.tensors[x].shape):
            if number is not None and not self._program.sizes[number].operation:
                self._symbols.setdefault(number, tirx.Var("size", "int64"))

    def _tensor(self, x: int) -> Any:
        return self._viewed(x, self._program.tensors[x].shape)

    def _viewed(self, x: int, shape: Extents | None) -> Any:
        """None asks for one axis."""
        if x in self._constants:
            sizes = -1 if shape is None else [*map(self._program.usual, shape)]
            return constant_of(self._constants[x].reshape(sizes))
        value, own = self._values[x], self._program.tensors[x].shape
        wanted = (
            [functools.reduce(operator.mul, self._sizes(own), _number(1))]
            if shape is None
            else self._sizes(shape)
        )
        if structural_equal([*value.ty.shape.values], wanted):
            return value
        if all(isinstance(size, int) for size in own):
            return self._builder.emit(relax.op.reshape(value, wanted))
        kind = relax.TensorType(wanted, self._program.tensors[x].dtype)
        reshaped = relax.call_pure_packed(
            "vm.builtin.reshape", value, relax.ShapeExpr(wanted), ty_args=kind
        )
        return self._builder.emit(reshaped)

    def _type(self, x: int, shape: Extents | None = None) -> Any:
        stored = self._program.tensors[x]
        return relax.TensorType(self._sizes(stored.shape if shape is None else shape), stored.dtype)

    def _sizes(self, sizes: Extents) -> list[Any]:
        return [*map(self._size, sizes)]

    def _size(self, size: Polynomial) -> Any:
        if isinstance(size, int):
            return _number(size)
        terms = (
            functools.reduce(operator.mul, map(self._atom, atoms), _number(n)) for n, *atoms in size
        )
        return functools.reduce(operator.add, terms)

    def _atom(self, number: int) -> Any:
        size = self._program.sizes[number]
        return (
            _OPERATIONS[size.operation](*self._sizes(size.operands))
            if size.operation
            else self._symbols[number]
        )


def _number(value: int) -> Any:
    return tirx.const(value, "int64")


def _with_outputs_last(function: Any, call: Call) -> Any:
    """Relax passes the sizes before them."""
    if not call.use.sizes:
        return function
    function, count = with_empty_sums(function), len(call.inputs)
    (*buffers,) = function.params[: -len(call.use.sizes)]
    parameters = [*buffers[:count], *function.params[len(buffers) :], *buffers[count:]]
    return tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs)
