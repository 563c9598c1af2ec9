"""Links libraries that hold a cubin, so that loading one needs no compiler."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tvm

from tunefleet.compiler.cuda import limits
from tunefleet.compiler.cuda.compilers import compile_cubin
from tunefleet.compiler.libraries import link
from tunefleet.compiler.patches import shared_memory
from tunefleet.compiler.patches.cubins import keep_sources, pack_imports
from tunefleet.compiler.patches.cuda_source import with_plain_results
from tunefleet.core.libraries import Library, Usage
from tunefleet.protocol.steps import CudaBuild


def build_library(
    lower: Callable[[], Any],
    target: dict[str, Any],
    cuda: CudaBuild,
    linker: str | None,
    may_spill: bool = True,
    **of_the_context: Any,
) -> Library:
    """`lower` calls TVM's build. Raises `OverLimit`."""
    keep_sources()
    shared_memory.ask_when_needed()
    launches: list[limits.Launch] = []
    with tvm.transform.PassContext(instruments=[limits.LaunchReader(launches)], **of_the_context):
        built = lower()
    for launch in launches:
        limits.check_launch(launch, target)
    module = built if isinstance(built, tvm.runtime.Module) else built.mod
    cubins, usage = {}, dict[str, Usage]()
    for source in _sources(module):
        cubin = compile_cubin(with_plain_results(source), target["arch"], cuda.compiler)
        cubins[source.encode()] = cubin.content
        usage |= cubin.usage
    for launch in launches:
        limits.check_shared_memory(launch, usage[launch.kernel], cuda.shared_bytes)
        if not may_spill:
            limits.check_spills(usage[launch.kernel])
    content = link(module, linker, fpack_imports=partial(pack_imports, cubins))
    return Library(content, usage=tuple(usage[launch.kernel] for launch in launches))


def _sources(module: tvm.runtime.Module) -> Iterator[str]:
    if module.kind == "cuda":
        yield str(module.inspect_source("cuda"))
    for imported in module.imports:
        yield from _sources(imported)
