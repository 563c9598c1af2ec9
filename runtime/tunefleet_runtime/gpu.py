"""A model that was tuned for a GPU. TVM's runtime runs it, so only this module imports that."""

import ctypes
import json
import tempfile
import threading
from pathlib import Path
from typing import Any

from tunefleet_runtime import gpu_inputs, native
from tunefleet_runtime.errors import CannotLoad, RunFailed
from tunefleet_runtime.loading import Feed, Port, Results, read_library

PORTS = "model_ports.json"
_LIBRARY = "model.so"


class GpuModel:
    """Runs take turns, since they share the model's memory on the GPU."""

    provider, threads = "CUDAExecutionProvider", 1

    def __init__(self, folder: Path) -> None:
        try:
            described = json.loads((folder / PORTS).read_bytes())
            self.inputs, self.outputs = (
                [Port(each["name"], each["dtype"], each["shape"]) for each in described[kind]]
                for kind in ("inputs", "outputs")
            )
            self.metadata, self._described = described["metadata"], described
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CannotLoad(f"{folder / PORTS} is damaged ({error}); copy it again") from None
        self._tvm, self._turn = _tvm_with_cuda(), threading.Lock()
        self._device, self._tensors = self._tvm.cuda(0), dict[str, Any]()
        # A copy, since dlopen would take a new export at an old path for the one that it has.
        with tempfile.NamedTemporaryFile(suffix=".so") as copy:
            copy.write(read_library(folder / _LIBRARY))
            copy.flush()
            try:
                _require_architecture(self._device, described["architecture"])
                machine = self._tvm.runtime.vm.VirtualMachine
                self._main = machine(self._tvm.runtime.load_module(copy.name), self._device)["main"]
            except RuntimeError as error:
                raise CannotLoad(f"{folder / _LIBRARY} cannot be loaded: {error}") from None

    def run(self, feed: Feed) -> Results:
        arrays = gpu_inputs.checked(self._described, dict(feed))
        with self._turn:
            try:
                found = self._main(*map(self._on_gpu, self.inputs, arrays))
                values = [found] if len(self.outputs) == 1 else found
                return [
                    (port.name, tensor.numpy())
                    for port, value in zip(self.outputs, values, strict=True)
                    for tensor in (value if port.shape is None else [value])
                ]
            except RuntimeError as error:
                raise RunFailed(str(error)) from None

    def _on_gpu(self, port: Port, array: native.Array) -> Any:
        kept = self._tensors.get(port.name)
        if kept is None or tuple(kept.shape) != array.shape:
            kept = self._tvm.runtime.empty(array.shape, port.dtype, self._device)
            self._tensors[port.name] = kept
        return kept.copyfrom(array)


def _tvm_with_cuda() -> Any:
    """TVM cannot find the `libcudart` of NVIDIA's wheel, and then silently goes without CUDA."""
    try:
        from cuda import pathfinder

        ctypes.CDLL("libcuda.so.1")
        pathfinder.load_nvidia_dynamic_lib("cudart")
        import tvm.runtime.vm

        # In case TVM was imported before that.
        ctypes.CDLL(str(Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"))
    except (ImportError, OSError, RuntimeError) as error:
        raise CannotLoad(
            "the model is for a GPU, which takes NVIDIA's driver and "
            f"`pip install 'tunefleet-runtime[cuda]'` ({str(error).splitlines()[0]})"
        ) from None
    return tvm


def _require_architecture(device: Any, wanted: str) -> None:
    if not device.exist:
        raise CannotLoad("the model is for a GPU, and CUDA sees none; see `nvidia-smi`")
    if (own := f"sm_{device.compute_version.replace('.', '')}") != wanted.removesuffix("a"):
        raise CannotLoad(f"the model is for {wanted}, and this GPU is {own}; tune it for that")
