"""Races what two exports have in common, and prints a `Comparison`."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from tunefleet.core.conditions import Conditions
from tunefleet.core.limits import MAX_TENSOR_BYTES
from tunefleet.errors import BadInput, TunefleetError
from tunefleet.formats import job_files, stock_files
from tunefleet.formats.uploads import read_whole
from tunefleet.host import gpus
from tunefleet.host.cores import device_cores
from tunefleet.protocol.children import Fault
from tunefleet.protocol.comparisons import CompareOrder, Comparison, Raced
from tunefleet.service.children.handle import Child
from tunefleet.service.children.nursery import Nursery
from tunefleet.service.launch import Launch, Service
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_workers.compare import exports
from tunefleet_workers.compare.exports import Export, Kernel
from tunefleet_workers.compare.messages import (
    RACE_KERNELS,
    RACE_MODELS,
    KernelRace,
    ModelRace,
    Rounds,
)
from tunefleet_workers.measure.nurseries import runner_options

_ATTEMPTS = 3
_LIMIT_S = 3600
_ROOM_BYTES = 4 * MAX_TENSOR_BYTES


def main(settings: Settings, launch: Launch) -> None:
    order = launch.compare
    assert order
    first, second = exports.read(order.first), exports.read(order.second)
    if (first.result.model is None) != (second.result.model is None):
        raise BadInput("only one of the two is a model's; give two models, or two sets of kernels")
    if first.device.target["kind"] != second.device.target["kind"]:
        raise BadInput("one of the two is for a CPU and one for a GPU; give two of one kind")
    with _runner(settings, first, second) as child:
        child.use_plugins(tuple(map(job_files.read_plugin, order.plugins)))
        judge = _Judge(order, child, first, second)
        results = judge.kernels() if first.result.model is None else [judge.models()]
    found = {"first": first.label, "second": second.label, "fail_slower": order.fail_slower}
    print(
        Comparison.model_validate(
            found | {"results": results, "warnings": judge.warnings}
        ).model_dump_json()
    )


@contextmanager
def _runner(settings: Settings, *sides: Export) -> Iterator[Child]:
    """On as many cores as they were tuned for, or on the first GPU."""
    gpu = gpus.find_gpus()[0] if sides[0].device.target["kind"] == "cuda" else None
    count = max(int(side.device.target.get("num-cores", 1)) for side in sides)
    cores = () if gpu else device_cores(settings.cores)[:count]
    options = runner_options(_ROOM_BYTES >> 20, settings.lock_dir, cores, gpu is not None)
    visible = {"CUDA_VISIBLE_DEVICES": gpu.uuid if gpu else ""}
    with (
        Nursery([RACE_KERNELS.module], visible) as nursery,
        Child(nursery.address, options) as child,
    ):
        yield child


class _Judge:
    def __init__(self, order: CompareOrder, child: Child, first: Export, second: Export) -> None:
        self._limit, self._child, self._first, self._second = (
            order.fail_slower,
            child,
            first,
            second,
        )
        self._samples = read_whole(order.inputs) if order.inputs else None
        self._on_gpu = first.device.target["kind"] == "cuda"
        self.warnings: list[str] = []

    def kernels(self) -> list[Raced]:
        first, second = self._first, self._second
        pairs = list(exports.pairs(first.kernels, second.kernels))
        if not pairs:
            raise BadInput(
                f"no kernel of {first.label} takes the same arguments as one of {second.label}, "
                "so there is nothing to race; give two that tuned the same shapes"
            )
        for side, paired in zip((first, second), zip(*pairs, strict=True), strict=True):
            if alone := [kernel.name for kernel in side.kernels if kernel not in paired]:
                self.warnings.append(
                    f"not raced, as only {side.label} has them: {', '.join(alone)}"
                )
        workloads = read_whole(first.folder / stock_files.WORKLOADS)
        results = []
        for ours, theirs in pairs:
            sides = (
                (first.library(ours), _conditions(ours)),
                (second.library(theirs), _conditions(theirs)),
            )
            race = KernelRace(ours.arguments, workloads, sides, self._samples, self._on_gpu)
            name = ours.name if ours.name == theirs.name else f"{ours.name} and {theirs.name}"
            results.append(
                self._race(name, "kernel", partial(self._child.run, RACE_KERNELS, race, _LIMIT_S))
            )
        return results

    def models(self) -> Raced:
        first, second = self._first, self._second
        assert first.result.model
        folders, inputs = (first.folder, second.folder), first.result.model.inputs
        # Fixed sizes come first, since a model with ranges can take those of one without.
        shapes = first.usual_shapes()
        for each in second.result.model.inputs if second.result.model else ():
            if all(isinstance(size, int) for size in each.shape):
                shapes[each.name] = tuple(each.shape)
        race = ModelRace(folders, inputs, shapes, self._samples, self._on_gpu)
        return self._race(
            first.result.name, "model", partial(self._child.run, RACE_MODELS, race, _LIMIT_S)
        )

    def _race(
        self, name: str, kind: Literal["kernel", "model"], run: Callable[[], Rounds]
    ) -> Raced:
        """One that was disturbed, or that would fail the gate, goes on in a fresh process."""
        attempts: list[Rounds] = []
        while True:
            attempts.append(self._attempt(name, run))
            raced = self._judged(
                name, kind, [x for x in attempts if not x.is_disturbed] or attempts
            )
            if len(attempts) == _ATTEMPTS or not (raced.too_slow or raced.disturbed):
                break
        if raced.disturbed:
            self.warnings.append(f"{name}: other work had the cores, so its times may be off")
        if not attempts[0].agrees:
            self.warnings.append(
                f"{name}: their results differ by more than rounding usually explains"
            )
        return raced

    def _attempt(self, name: str, run: Callable[[], Rounds]) -> Rounds:
        try:
            with self._child:
                return run()
        except Fault as fault:
            classes = " and ".join({x.device.device_class: 0 for x in (self._first, self._second)})
            raise BadInput(
                f"{name} could not be run here ({fault}); they were tuned for {classes}, "
                "so compare them on such a machine, with any --inputs and --plugin that they need"
            ) from None
        except TunefleetError as error:
            raise BadInput(f"{name}: {error}") from None

    def _judged(self, name: str, kind: Literal["kernel", "model"], attempts: list[Rounds]) -> Raced:
        times_s = [pair for attempt in attempts for pair in attempt.times_s]
        lower, ratio, upper = statistics.quantiles(second / first for first, second in times_s)
        first_s = statistics.median(first for first, _ in times_s)
        return Raced(
            name=name,
            kind=kind,
            first_s=first_s,
            second_s=first_s * ratio,
            ratio=ratio,
            spread=(upper - lower) / ratio,
            rounds=len(times_s),
            difference=attempts[0].difference,
            disturbed=attempts[0].is_disturbed,
            too_slow=self._limit is not None and ratio > 1 + self._limit,
        )


def _conditions(kernel: Kernel) -> Conditions:
    constants = (n for n, each in enumerate(kernel.arguments) if each.name in kernel.constants)
    return kernel.conditions or Conditions(constants=tuple(constants))


if __name__ == "__main__":
    run_service(Service.COMPARE, main)
