"""Packs each call's weights as a model is built, so that its files hold only what kernels read."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tvm

from tunefleet.compiler.host_tensors import as_array, as_tensor, can_share
from tunefleet.core.libraries import PACK_ENTRY
from tunefleet.core.model_plan import CompiledKernel
from tunefleet.core.tensors import Array
from tunefleet.models.weights import WeightsFile


class Packer:
    def __init__(
        self, kernels: Iterable[CompiledKernel], weights: WeightsFile, folder: Path
    ) -> None:
        self._weights, self._functions = weights, {}
        for kernel in {k.symbol: k for k in kernels if k.packed}.values():
            (path := folder / f"pack_{kernel.symbol}.so").write_bytes(kernel.packer)
            self._functions[kernel.symbol] = tvm.runtime.load_module(str(path))[PACK_ENTRY]
        self._done: dict[object, tuple[Sequence[Array], list[Array]]] = {}

    def packed(self, kernel: CompiledKernel, constants: Sequence[Array]) -> list[Array]:
        """In the file of weights."""
        key = kernel.symbol, *(array.ctypes.data for array in constants)
        if kernel.packed and key not in self._done:
            given = (
                as_tensor(x) if can_share(x) else tvm.runtime.tensor(np.array(x)) for x in constants
            )
            made = [tvm.runtime.empty(tensor.shape, tensor.dtype) for tensor in kernel.packed]
            self._functions[kernel.symbol](*given, *made)
            # The constants stay, so that no others get their addresses.
            self._done[key] = constants, [self._weights.keep(as_array(x)) for x in made]
        return self._done[key][1] if kernel.packed else []
