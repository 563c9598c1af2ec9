"""The two files that hold a model with its weights inside, for stock TVM."""

import mmap
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.support.cc import create_shared

from tunefleet.compiler import bindings
from tunefleet.compiler.host_tensors import as_array
from tunefleet.compiler.patches import branch_memory, empty_constants, loop_vectors
from tunefleet.compiler.patches.cubins import pack_imports
from tunefleet.compiler.patches.tensor_json import LargeConstants
from tunefleet.core import model_files
from tunefleet.core.model_plan import CompiledKernel
from tunefleet.core.tensors import Array
from tunefleet.models import first_release, relax_modules
from tunefleet.models.packed_weights import Packer
from tunefleet.models.resolution import Resolved, resolve
from tunefleet.protocol.steps import Extents, ModelBuild, ModelChoice

_SMALLEST_WEIGHT_BYTES = 1024
_TELLING_BYTES = 256


def module_for(choice: ModelChoice, resolved: Resolved | None) -> tvm.IRModule:
    return relax_modules.module_for(resolved) if resolved else first_release.module_for(choice)


def write_lowered(choice: ModelChoice) -> Path | None:
    """The module that the exported records match, if Relax can say it."""
    if (resolved := resolve(choice)) and resolved.program.obstacle:
        return None
    large, path = LargeConstants(), choice.weights.with_name(model_files.LOWERED)
    module = bindings.replace_constants(
        module_for(choice, resolved), lambda c: large.stand_in(c) if _is_weight(c) else c
    )
    with path.open("wb") as file:
        large.save_json(module, file)
    return path


def calling_compiled(
    module: tvm.IRModule, compiled: Mapping[str, CompiledKernel], packer: Packer
) -> tvm.IRModule:
    """But for kernels that take sizes, which Relax passes in another place."""

    def call_by_symbol(_: relax.BlockBuilder, binding: Any) -> Any:
        call = binding.value
        if (kernel := compiled.get(bindings.kernel_called(call) or "")) is None:
            return None
        given = list(call.args[1].fields)
        if not all(isinstance(each.ty, relax.TensorType) for each in given):
            return None
        packed = packer.packed(kernel, [as_array(given[n].value) for n in kernel.constants])
        arguments = [*(given[n] for n in kernel.kept), *map(relax_modules.constant_of, packed)]
        return relax.call_dps_packed(kernel.symbol, arguments, call.ty)

    return bindings.rewrite_bindings(module, call_by_symbol)


def link_library(
    module: tvm.IRModule, objects: Sequence[Path], request: ModelBuild, beside: Executor
) -> Future[Extents]:
    """The linker runs `beside` the caller. The result says where the weights lie in the library,
    so that they need not be stored again."""
    path = request.choice.weights.with_name(model_files.STOCK_LIBRARY)
    weights = _weights_of(module)

    def link(*arguments: Any, **options: Any) -> Extents:
        create_shared(*arguments, **options)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as found:
            return _find_all(weights, found)

    kernels = (each for each in module.functions.values() if isinstance(each, tvm.tirx.PrimFunc))
    target = tvm.target.Target(loop_vectors.target_for(kernels, request.target))
    with tvm.transform.PassContext(disabled_pass=branch_memory.unsafe_passes(module)):
        built = relax.build(empty_constants.as_views(module), target)
    linked: Future[Extents] = built.export_library(
        str(path),
        fcompile=partial(beside.submit, link),
        workspace_dir=str(path.parent),
        cc=request.linker,
        addons=list(map(str, objects)),
        fpack_imports=partial(pack_imports, {}),
    )
    return linked


def _is_weight(constant: Any) -> bool:
    value = constant.value
    return (
        isinstance(value, tvm.runtime.Tensor) and as_array(value).nbytes >= _SMALLEST_WEIGHT_BYTES
    )


def _weights_of(module: tvm.IRModule) -> list[Array]:
    weights: list[Array] = []

    def note(value: Any) -> None:
        if isinstance(value, tvm.ir.GenericConst) and _is_weight(value):
            weights.append(as_array(value.value).reshape(-1).view("uint8"))

    relax.analysis.post_order_visit(module["main"], note)
    return weights


def _find_all(weights: list[Array], content: mmap.mmap) -> Extents:
    """They are in the order of their first use, each after its size. A wrong find costs space."""
    extents, position = [], 0
    for weight in {weight.ctypes.data: weight for weight in weights}.values():
        size = weight.size.to_bytes(8, "little")
        if (found := content.find(size + weight[:_TELLING_BYTES].tobytes(), position)) >= 0:
            extents.append((found + len(size), position := found + len(size) + weight.size))
    return extents
