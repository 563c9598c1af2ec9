"""A model's files for a GPU: one library for TVM's runtime, and what a session must know of it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from tunefleet.compiler import bindings, reference, traces
from tunefleet.compiler.cuda import defaults, libraries, plain_threads
from tunefleet.compiler.host_tensors import as_array
from tunefleet.compiler.ir import find_all, in_a_root_block, with_buffers
from tunefleet.compiler.packing import split_off_packing
from tunefleet.compiler.patches import branch_memory, empty_constants
from tunefleet.core import model_files
from tunefleet.core.libraries import PACK_ENTRY, PACKED_ENTRY
from tunefleet.core.model_program import Branch, Program
from tunefleet.models import gpu_ports, relax_modules, stock_forms
from tunefleet.models.resolution import Resolved
from tunefleet.protocol.steps import Extents, ModelBuild


def write_files(request: ModelBuild, resolved: Resolved | None) -> dict[str, Extents]:
    assert request.cuda is not None
    # A GPU's default pipeline would fuse and schedule the kernels again.
    target, pipeline = tvm.target.Target(request.target), relax.get_pipeline("default_build")
    with target:
        module = _with_only_kernels(stock_forms.module_for(request.choice, resolved))
    module = empty_constants.as_views(_scheduled(module, request))
    lower = partial(relax.build, module, target, None, pipeline)
    # Launching a kernel takes longer than most of a model's run.
    config = {"relax.backend.use_cuda_graph": not resolved or _is_fixed(resolved.program)}
    unsafe = branch_memory.unsafe_passes(module)
    library = libraries.build_library(
        lower, request.target, request.cuda, request.linker, config=config, disabled_pass=unsafe
    )
    files = {model_files.STOCK_LIBRARY: library.content}
    if resolved:
        ports = gpu_ports.described(resolved.program, request.target["arch"])
        files[model_files.GPU_PORTS] = ports.encode()
    for name, content in files.items():
        request.choice.weights.with_name(name).write_bytes(content)
    return {name: [] for name in files}


def _is_fixed(program: Program) -> bool:
    """TVM's graphs go wrong around a branch, or a size that is known only in the run."""
    return not program.sizes and not any(isinstance(step, Branch) for step in program.main.steps)


def _with_only_kernels(module: tvm.IRModule) -> tvm.IRModule:
    """The pipeline would leave Relax's own operators to the host, which cannot read the GPU."""
    for name, function in module.functions.items():
        if isinstance(function, tirx.PrimFunc):
            # TVM's search for reshapes needs one.
            module[name] = in_a_root_block(function)
    passes = relax.backend.DispatchSortScan(), relax.transform.LegalizeOps()
    return tvm.transform.Sequential([*passes, relax.transform.RewriteDataflowReshape()])(module)


def _scheduled(module: tvm.IRModule, request: ModelBuild) -> tvm.IRModule:
    kernels = {name: _Kernel(module, name, request) for name in set(bindings.kernel_calls(module))}
    for name, kernel in kernels.items():
        bindings.add_kernel(module, f"{name}_on_gpu", kernel.function)

    def call_scheduled(builder: relax.BlockBuilder, binding: Any) -> Any:
        if (name := bindings.kernel_called(call := binding.value)) is None:
            return None
        return kernels[name].call(builder, module.get_global_var(f"{name}_on_gpu"), call)

    return bindings.rewrite_bindings(module, call_scheduled)


class _Kernel:
    """It takes its packed constants first, and the tensors between its own launches last.

    Those would otherwise come from a pool, whose memory a graph must not hold on to.
    """

    def __init__(self, module: tvm.IRModule, name: str, request: ModelBuild) -> None:
        self._constants: Sequence[int] = ()
        self._pack: Any = None
        self._packed: Sequence[Any] = ()
        if ranged := request.ranged.get(name):
            function = _in_the_order_of(module[name], tvm.ir.load_json(ranged)["main"])
        elif (tuned := request.scheduled.get(name)) and tuned.trace[0]:
            scheduled = traces.scheduled(tvm.ir.load_json(tuned.module_json), tuned.trace)
            split, self._packed = split_off_packing(scheduled, tuned.constants)
            function = split[PACKED_ENTRY if self._packed else "main"]
            if self._packed:
                packing = reference.unbind(tvm.IRModule({"main": split[PACK_ENTRY]}))
                self._pack = tvm.tirx.build(packing, target="llvm")[PACK_ENTRY]
                self._constants = tuned.constants
        else:
            alone = tvm.IRModule({"main": module[name].with_attr("global_symbol", "main")})
            try:
                function = defaults.default_schedule(alone, request.target).mod["main"]
            except ValueError:
                function = plain_threads.with_threads(module[name])
        own, count = [*function.params], len(function.params) - len(self._packed)
        read = {load.source for load in find_all(function.body, tvm.ir.TensorLoad)}
        self._dropped = {n for n in self._constants if own[n] not in read}
        kept = [each for n, each in enumerate(own[:count]) if n not in self._dropped]
        body, self._scratch = _without_scratch(function.body)
        parameters = [*own[count:], *kept, *self._scratch]
        self.function = tirx.PrimFunc(parameters, body, function.ret_type, function.attrs)

    def call(self, builder: relax.BlockBuilder, kernel: Any, original: Any) -> Any:
        given = [*original.args[1].fields]
        packed = [tvm.runtime.empty(each.shape, each.dtype) for each in self._packed]
        if packed:
            self._pack(*(given[n].value for n in self._constants), *packed)
        inputs = [relax_modules.constant_of(as_array(each)) for each in packed]
        inputs += [each for n, each in enumerate(given) if n not in self._dropped]
        is_several = isinstance(original.ty, relax.TupleType)
        results = [*original.ty.fields] if is_several else [original.ty]
        scratch = [relax.TensorType([*map(int, b.shape)], str(b.dtype)) for b in self._scratch]
        made = relax.call_tir(kernel, inputs, [*results, *scratch])
        if not scratch:
            return made
        made = builder.emit(made)
        return relax.Tuple([made[n] for n in range(len(results))]) if is_several else made[0]


def _in_the_order_of(original: Any, function: Any) -> Any:
    """Relax passes the sizes before the outputs."""
    buffers = (each for each in function.params if _is_buffer(each))
    sizes = (each for each in function.params if not _is_buffer(each))
    parameters = [next(buffers if _is_buffer(each) else sizes) for each in original.params]
    return tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs)


def _is_buffer(parameter: Any) -> bool:
    return not isinstance(parameter.ty, tvm.ir.PrimType)


def _without_scratch(body: Any) -> tuple[Any, list[Any]]:
    if not isinstance(body, s_tir.SBlockRealize):
        return body, []
    scratch = [
        buffer
        for buffer in body.block.alloc_buffers
        if buffer.scope() == "global" and all(isinstance(n, tirx.IntImm) for n in buffer.shape)
    ]
    others = [buffer for buffer in body.block.alloc_buffers if buffer not in set(scratch)]
    block = with_buffers(body.block, others, body.block.body)
    return s_tir.SBlockRealize([], body.predicate, block), scratch
