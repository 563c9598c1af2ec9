"""Kernels for the operators that join no group, where TVM's own would lose a NaN or an infinity."""

import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from tunefleet.compiler.extremes import MAX, MIN, Extreme, Lookup, Term, clipped, is_number, like
from tunefleet.core import dtypes
from tunefleet.models.formulas import dtype_of

Legalization = Callable[[relax.BlockBuilder, relax.Call], Any]


def legalizations() -> dict[str, Legalization]:
    kernels: dict[str, Callable[..., te.Tensor]] = {
        "nn.relu": lambda _, x: _each(x, lambda value: MAX.bounded(value, like(value, 0))),
        "clip": lambda call, x: _each(x, lambda v: clipped(v, *(n.value for n in call.args[1:]))),
        **{f"nn.max_pool{rank}d": _max_pool for rank in (1, 2, 3)},
    }
    for name, extreme in (("max", MAX), ("min", MIN)):
        kernels[f"{name}imum"] = functools.partial(_pairwise, extreme)
        kernels[name] = functools.partial(_reduction, extreme)
        kernels[f"arg{name}"] = functools.partial(_position, extreme)
    own = {f"relax.{name}": functools.partial(_legalize, k) for name, k in kernels.items()}
    return own | dict.fromkeys(("relax.multiply", "relax.divide"), _product)


def _product(builder: relax.BlockBuilder, call: Any) -> Any:
    """TVM writes a single number into the kernel, and a 0 there makes even a NaN's product 0."""
    numbers = [x for x in call.args if isinstance(x, tvm.ir.GenericConst) and not x.ty.ndim]
    if all(number.value.numpy() for number in numbers):
        return call.op.get_attr("FLegalize")(builder, call)
    return builder.call_te(getattr(topi, call.op.name.removeprefix("relax.")), *call.args)


def _legalize(kernel: Callable[..., te.Tensor], builder: relax.BlockBuilder, call: Any) -> Any:
    tensors = [x for x in call.args if isinstance(x.ty, relax.TensorType)]
    name = str(call.op.name).rpartition(".")[2]
    return builder.call_te(lambda *given: kernel(call, *given), *tensors, primfunc_name_hint=name)


def _each(x: te.Tensor, formula: Term) -> te.Tensor:
    return te.compute(x.shape, lambda *index: formula(x(*index)), "each")


def _is_float(x: te.Tensor) -> bool:
    return dtype_of(x) in dtypes.FLOATS


def _pairwise(extreme: Extreme, _: Any, a: te.Tensor, b: te.Tensor) -> te.Tensor:
    shape = topi.add(a, b).shape

    def read(x: te.Tensor, index: Any) -> Any:
        own = zip(x.shape, index[len(index) - len(x.shape) :], strict=True)
        return x(*(0 if getattr(size, "value", None) == 1 else i for size, i in own))

    return te.compute(shape, lambda *index: extreme.of([read(a, index), read(b, index)]), "y")


def _reduction(extreme: Extreme, call: Any, x: te.Tensor) -> te.Tensor:
    axes, keeps = call.attrs.axis, call.attrs.keepdims
    return _mended(extreme, x, lambda over, terms: over(terms, axes, keeps))


def _max_pool(call: Any, x: te.Tensor) -> te.Tensor:
    given, pool = call.attrs, getattr(topi.nn, f"pool{len(x.shape) - 2}d")
    window = given.pool_size, given.strides, given.dilation, given.padding
    return _mended(MAX, x, lambda _, terms: pool(terms, *window, "max", given.ceil_mode))


def _mended(extreme: Extreme, x: te.Tensor, apply: Callable[..., te.Tensor]) -> te.Tensor:
    """`apply(topi.max, x)` is TVM's own kernel."""
    plain = apply(topi.max if extreme.is_max else topi.min, x)
    if not _is_float(x):
        return plain

    def reduce(name: str, term: Term) -> Lookup:
        results = apply(topi.max, _each(x, term)) if name == "kind" else plain
        return lambda index: results(*index)

    at = extreme.reduced(reduce)
    return te.compute(plain.shape, lambda *index: at(index), "y")


def _position(extreme: Extreme, call: Any, x: te.Tensor) -> te.Tensor:
    """Of the first NaN, or else of the first extreme. TVM gives -1 if it finds no better start."""
    axis = int(call.attrs.axis) % len(x.shape)
    peaks = _mended(extreme, x, lambda over, terms: over(terms, axis, True))

    def candidate(*index: Any) -> Any:
        value = x(*index)
        zero, size = tirx.const(0, "int64"), x.shape[axis].astype("int64")
        delay = tirx.Select(value == peaks(*index[:axis], 0, *index[axis + 1 :]), zero, size)
        # TVM narrows an index inside a Select, and then finds that its types differ.
        return index[axis] + (tirx.Select(is_number(value), delay, zero) if _is_float(x) else delay)

    return topi.min(te.compute(x.shape, candidate, "candidate"), axis, call.attrs.keepdims)
