"""The two files that hold a model with its weights inside, for stock TVM."""

import mmap
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.support.cc import create_shared

from tunefleet.compiler import bindings
from tunefleet.compiler.host_tensors import as_array
from tunefleet.compiler.patches.cubins import pack_imports
from tunefleet.compiler.patches.tensor_json import LargeConstants
from tunefleet.core import model_files
from tunefleet.core.tensors import Array
from tunefleet.models import guards, sites
from tunefleet.models.weights import is_weight
from tunefleet.protocol.steps import Extents, ModelBuild, ModelChoice

_TELLING_BYTES = 256


def write_lowered(choice: ModelChoice) -> Path:
    """The module that the exported records match."""
    large, path = LargeConstants(), choice.weights.with_name(model_files.LOWERED)
    module = bindings.replace_constants(
        guards.unguarded(sites.resolve(choice)), lambda c: large.stand_in(c) if is_weight(c) else c
    )
    with path.open("wb") as file:
        large.save_json(module, file)
    return path


def link_library(
    module: tvm.IRModule, objects: Sequence[Path], request: ModelBuild, beside: Executor
) -> Future[Extents]:
    """The linker runs `beside` the caller. The result says where the weights lie in the library,
    so that they need not be stored again."""
    module = guards.unguarded(module)
    path = request.choice.weights.with_name(model_files.STOCK_LIBRARY)
    weights = _weights_of(module)

    def link(*arguments: Any, **options: Any) -> Extents:
        create_shared(*arguments, **options)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as found:
            return _find_all(weights, found)

    linked: Future[Extents] = relax.build(module, tvm.target.Target(request.target)).export_library(
        str(path),
        fcompile=partial(beside.submit, link),
        workspace_dir=str(path.parent),
        cc=request.linker,
        addons=list(map(str, objects)),
        fpack_imports=partial(pack_imports, {}),
    )
    return linked


def _weights_of(module: tvm.IRModule) -> list[Array]:
    weights: list[Array] = []

    def note(value: Any) -> None:
        if isinstance(value, tvm.ir.GenericConst) and is_weight(value):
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
