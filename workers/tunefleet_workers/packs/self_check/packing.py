"""`tunefleet pack-check`."""

from tunefleet.errors import BadInput
from tunefleet.host import linkers
from tunefleet.host.typical_gpus import typical_gpu
from tunefleet.protocol.children import ChildOptions
from tunefleet.service.children.handle import Child
from tunefleet.service.launch import Launch, Service
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_workers.build import toolchains
from tunefleet_workers.packs import archive
from tunefleet_workers.packs.self_check import building, suite


def main(settings: Settings, launch: Launch) -> None:
    if (order := launch.pack) is None:
        raise BadInput("run `tunefleet pack-check FILE`")
    functions = building.parse_operators([*building.OPERATORS, *order.operators])
    devices = {suite.name_for(each): typical_gpu(each) for each in order.capabilities}
    tools = toolchains.Toolchains(linkers.require_linkers())
    if devices:
        options = ChildOptions(settings.build_memory_mb << 20, settings.lock_dir)
        wanted = "auto" if settings.cuda_compiler == "none" else settings.cuda_compiler
        with Child(launch.nursery or "", options) as child:
            tools = toolchains.Toolchains(
                tools.linkers, toolchains.working_cuda_compiler(child, wanted)
            )
    suites = {}
    for name, hardware in (devices | {suite.CPU: building.any_cpu()}).items():
        print(f"Building for {name}...", flush=True)
        try:
            suites[name] = building.build_suite(hardware, tools, functions, order.candidates)
        except RuntimeError as error:
            raise BadInput(f"nothing can be built for {name}: {error}") from None
    size = archive.write_pack(order.path, "self_check", suites, bool(devices))
    print(f"{order.path} takes {size / 2**20:.1f} MiB. On the other host: sh {order.path.name}")


if __name__ == "__main__":
    run_service(Service.PACK_CHECK, main, ["tunefleet.compiler.cuda.compilers"])
