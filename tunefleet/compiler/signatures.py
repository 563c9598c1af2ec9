"""Binds a function's symbolic dimensions, and works out what it does with each parameter."""

from collections.abc import Mapping
from typing import Any, Literal

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler.extensions import supplied
from tunefleet.compiler.ir import find_all
from tunefleet.compiler.patches import custom_types
from tunefleet.core import dtypes
from tunefleet.core.limits import MAX_TENSOR_BYTES
from tunefleet.core.signatures import Argument, Signature
from tunefleet.errors import BadInput


def symbolic_dims(function: tirx.PrimFunc) -> list[str]:
    """The names in its buffers' shapes, and its integer parameters."""
    names = []
    for parameter in function.params:
        if tirx.is_buffer_var(parameter):
            names += [str(v.name) for size in parameter.shape for v in find_all(size, tirx.Var)]
        elif _is_integer_scalar(parameter):
            names.append(str(parameter.name))
    return list(dict.fromkeys(names))


def bind_dims(function: tirx.PrimFunc, values: Mapping[str, int]) -> tirx.PrimFunc:
    if not values:
        return function
    return bind_variables(function, {v: values[str(v.name)] for v in size_variables(function)})


def size_variables(function: tirx.PrimFunc) -> list[Any]:
    buffers = [p for p in function.params if tirx.is_buffer_var(p)]
    in_shapes = [v for buffer in buffers for size in buffer.shape for v in find_all(size, tirx.Var)]
    return list(dict.fromkeys([*filter(_is_integer_scalar, function.params), *in_shapes]))


def bind_variables(function: tirx.PrimFunc, values: Mapping[Any, int]) -> tirx.PrimFunc:
    """There is a value for each of its size variables."""
    # `specialize` binds only parameters, so the shapes' variables are made parameters first.
    others = [p for p in function.params if not _is_integer_scalar(p)]
    widened = tirx.PrimFunc([*others, *values], function.body, function.ret_type, function.attrs)
    return widened.specialize({v: tirx.IntImm(v.ty.dtype, size) for v, size in values.items()})


def read_signature(module: tvm.IRModule, label: str) -> Signature:
    function = module["main"]
    uses = _Uses(function)
    arguments = tuple(_argument(parameter, uses, label) for parameter in function.params)
    if all(argument.role == "input" for argument in arguments):
        raise BadInput(
            f"{label}: it writes none of its parameters, so there is no result to check; "
            "store the result in a buffer parameter"
        )
    signature = Signature(arguments=arguments, flop_count=_count_operations(module))
    if signature.nbytes > MAX_TENSOR_BYTES:
        raise BadInput(
            f"{label}: its tensors take {signature.nbytes / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_TENSOR_BYTES >> 30} GiB; tune a smaller shape"
        )
    return signature


def _count_operations(module: tvm.IRModule) -> int:
    """0 if it is unknown. For a loop of varying length, TVM would count the longest possible."""
    loops = find_all(module["main"].body, tirx.For, tirx.While)
    simplify = tvm.sym.Analyzer().simplify
    if not all(
        isinstance(loop, tirx.For) and isinstance(simplify(loop.extent), tirx.IntImm)
        for loop in loops
    ):
        return 0
    try:
        return max(0, int(s_tir.analysis.estimate_tir_flops(module)))
    except Exception:
        return 0


def _is_integer_scalar(parameter: Any) -> bool:
    return isinstance(parameter.ty, tvm.ir.PrimType) and str(parameter.ty.dtype) in dtypes.INTEGERS


def _argument(parameter: Any, uses: "_Uses", label: str) -> Argument:
    name = str(parameter.name)
    if not tirx.is_buffer_var(parameter):
        raise BadInput(
            f"{label}: parameter '{name}' is not a buffer; make it a constant in the function, "
            "or pass it as a buffer of one element"
        )
    dtype = custom_types.with_widths(str(parameter.dtype))
    custom = supplied.datatype_of(dtype)
    if dtype not in dtypes.SUPPORTED and custom is None:
        raise BadInput(
            f"{label}: parameter '{name}' has type {dtype}, which cannot be checked; "
            f"use one of {', '.join(dtypes.SUPPORTED)}"
        )
    shape = tuple(int(tvm.sym.Analyzer().simplify(size)) for size in parameter.shape)
    if any(size < 1 for size in shape):
        raise BadInput(f"{label}: parameter '{name}' has the empty shape {shape}; enlarge it")
    return Argument(
        name=name,
        shape=shape,
        dtype=dtype,
        role=uses.role(parameter),
        index_limit=uses.index_limits.get(parameter),
        tolerance=custom.tolerance if custom else None,
    )


class _Uses:
    """Walks the body in the order that it runs, following views back to their buffers."""

    def __init__(self, function: tirx.PrimFunc) -> None:
        self.index_limits: dict[Any, int] = {}
        self._written: set[Any] = set()
        self._read_first: set[Any] = set()
        self._views = {
            view.buffer: view.source.source
            for block in find_all(function.body, s_tir.SBlock)
            for view in block.match_buffers
        }
        self._bound = {b.var: b.value for b in find_all(function.body, tirx.Bind)}
        for realize in find_all(function.body, s_tir.SBlockRealize):
            variables = (iterator.var for iterator in realize.block.iter_vars)
            self._bound.update(zip(variables, realize.iter_values, strict=True))
        visitors = [
            (tvm.ir.TensorLoad, self._load),
            (tirx.BufferStore, self._store),
            (tvm.ir.Call, self._call),
        ]
        tvm_ffi.structural_walk(function.body, visitors, order="post")

    def role(self, parameter: Any) -> Literal["input", "output", "inout"]:
        if parameter not in self._written:
            return "input"
        return "inout" if parameter in self._read_first else "output"

    def _owner(self, buffer: Any) -> Any:
        return self._owner(self._views[buffer]) if buffer in self._views else buffer

    def _load(self, load: Any) -> None:
        if self._owner(load.source) not in self._written:
            self._read_first.add(self._owner(load.source))
        self._note_indices(load.source, load.indices)

    def _store(self, store: Any) -> None:
        self._written.add(self._owner(store.buffer))
        self._note_indices(store.buffer, store.indices)

    def _call(self, call: Any) -> None:
        """A buffer whose address is handed to other code may be both read and written there."""
        for argument in call.args:
            taken = isinstance(argument, tvm.ir.TensorLoad) and "address_of" in str(call.op)
            buffer = argument.source if taken else argument
            if isinstance(buffer, tirx.Var) and tirx.is_buffer_var(buffer):
                self._read_first.add(self._owner(buffer))
                self._written.add(self._owner(buffer))

    def _note_indices(self, buffer: Any, indices: Any) -> None:
        for index, size in zip(indices, buffer.shape, strict=True):
            while isinstance(index, tirx.Cast) or (
                isinstance(index, tirx.Var) and index in self._bound
            ):
                index = index.value if isinstance(index, tirx.Cast) else self._bound[index]
            if isinstance(index, tvm.ir.TensorLoad) and isinstance(size, tirx.IntImm):
                source = self._owner(index.source)
                self.index_limits[source] = min(int(size), self.index_limits.get(source, int(size)))
