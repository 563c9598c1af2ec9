"""A device, as the measure worker drives it: faults and verdicts become results."""

from dataclasses import replace

from tunefleet.core.conditions import Tolerance
from tunefleet.core.hardware import Hardware
from tunefleet.core.libraries import Library
from tunefleet.core.limits import MODEL_COPIES
from tunefleet.core.measurements import Measured
from tunefleet.core.rooflines import LARGEST_READ, Roofline
from tunefleet.formats.shared_libraries import has_symbol
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.plugin_files import PluginSet
from tunefleet.service.children.handle import Child
from tunefleet_workers import faults
from tunefleet_workers.measure import messages

_COPIES_IN_A_CHECK = 6
_OVERHEAD_LIMIT_S = 120.0
"""For making and comparing tensors, which does not count against a kernel's own time limit."""
_SCRATCH_ALLOCATOR = "__TVMBackendAllocWorkspace"


class Device:
    def __init__(self, child: Child, is_gpu: bool = False, is_board: bool = False) -> None:
        self.is_gpu, self.is_board = is_gpu, is_board
        self._child = child
        self._loaded: object = None

    def has_loaded(self, key: object) -> bool:
        return key is not None and key == self._loaded

    def load(self, setup: messages.Setup, key: object = None) -> None:
        """A CPU gets a fresh runner. A GPU's is kept, as a CUDA context takes long to make."""
        self._loaded = key
        if not self.is_gpu:
            self.restart()
        setup = replace(setup, on_gpu=self.is_gpu)
        self._child.set_up_with(messages.SET_UP, setup, _OVERHEAD_LIMIT_S)
        # The tensors, their initial values, a float64 copy and the reference, for each input set.
        self._child.extra_memory_bytes = 12 * setup.signature.nbytes * (1 + any(setup.integer_bits))

    def use_plugins(self, plugins: PluginSet) -> None:
        self._child.use_plugins(plugins)

    def check_plugins(self) -> None:
        self._loaded = None
        self._child.forget_setup()
        self._child.run(steps.CHECK_RUNNER, None, _OVERHEAD_LIMIT_S)

    def restart(self) -> None:
        self._child.close()

    def forget_scratch(self, binary: Library) -> None:
        """In a used process, TVM's scratch memory may still hold another kernel's right answers."""
        if not self.is_gpu or has_symbol(binary.content, _SCRATCH_ALLOCATOR):
            self.restart()

    def measure(self, trial_id: int, request: messages.TrialRequest) -> Measured:
        try:
            reply = self._child.run(messages.RUN_TRIAL, request, _total_limit(request.limit_s))
        except Fault as fault:
            return Measured(trial_id, *faults.while_running(fault, request.limit_s))
        verdict = reply.verdict
        result = Measured(
            trial_id,
            "ok",
            relative_error=verdict.relative_error,
            absolute_error=verdict.absolute_error,
            samples_s=reply.samples_s,
            anchor_samples_s=reply.anchor_samples_s,
        )
        if not request.tolerance.accepts(verdict.relative_error, verdict.absolute_error):
            result.outcome, result.error = "wrong_result", _explain(verdict, request.tolerance)
            # A wrong kernel may also have written where it should not.
            self.restart()
        return result

    def compute_reference(self, request: messages.ReferenceRequest) -> bytes:
        return self._child.run(messages.COMPUTE_REFERENCE, request, _total_limit(request.limit_s))

    def add_wide_integers(self, request: messages.WideRequest) -> bytes | None:
        limit_s = _total_limit(request.source.limit_s)
        return self._child.run(messages.ADD_WIDE_INTEGERS, request, limit_s)

    def race(self, request: messages.RaceRequest, limit_s: float) -> messages.RaceReply:
        return self._child.run(
            messages.RACE, request, _total_limit(limit_s * len(request.binaries))
        )

    def race_rivals(
        self, rivals: list[tuple[messages.Setup, Library]], limit_s: float
    ) -> list[float]:
        self._loaded = None
        self._child.forget_setup()
        rivals = [(replace(setup, on_gpu=self.is_gpu), library) for setup, library in rivals]
        with self._child.with_room(3 * sum(setup.signature.nbytes for setup, _ in rivals)):
            return self._child.run(
                messages.RACE_RIVALS, rivals, _total_limit(limit_s * len(rivals))
            )

    def measure_roofline(self, hardware: Hardware) -> Roofline:
        self._loaded = None
        self._child.forget_setup()
        with self._child.with_room(LARGEST_READ):
            return self._child.run(messages.MEASURE_ROOFLINE, hardware, _OVERHEAD_LIMIT_S)

    def check_model(self, request: messages.ModelCheck) -> messages.ModelReply:
        self._loaded, request = None, replace(request, on_gpu=self.is_gpu)
        self._child.forget_setup()
        files = request.files.model.parent.iterdir()
        size = len(request.inputs) + sum(file.stat().st_size for file in files)
        with self._child.with_room(MODEL_COPIES * size):
            return self._child.run(messages.CHECK_MODEL, request, _total_limit(request.limit_s))

    def check_ranged(self, request: messages.RangedCheck) -> messages.ModelReply:
        self._loaded, request = None, replace(request, on_gpu=self.is_gpu)
        self._child.forget_setup()
        size = max(probe.signature.nbytes for probe in request.probes)
        limit_s = _total_limit(request.limit_s * len(request.probes))
        with self._child.with_room(_COPIES_IN_A_CHECK * size):
            return self._child.run(messages.CHECK_RANGED, request, limit_s)


def _total_limit(run_limit_s: float) -> float:
    return _OVERHEAD_LIMIT_S + 6 * run_limit_s


def _explain(verdict: messages.Verdict, tolerance: Tolerance) -> str:
    if verdict.relative_error is None:
        return verdict.detail
    return (
        f"its relative error is {verdict.relative_error:.3g}, over the tolerance of "
        f"{tolerance.rtol:.3g}: {verdict.detail}"
    )
