"""Stock MetaSchedule's `tune_tir` and `tune_relax`, on the cluster."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.builder import LocalBuilder
from tvm.s_tir.meta_schedule.database import Database
from tvm.s_tir.meta_schedule.runner import LocalRunner

from tunefleet.client import records, targets, tvm_objects
from tunefleet.client.client import Client
from tunefleet.client.workloads import PluginLike
from tunefleet.compiler.patches import custom_types, private_names
from tunefleet.errors import BadInput, suggest
from tunefleet.plugins import Plugin

_ADVICE = {
    "space": "give schedule rules in a tunefleet.Plugin, through `plugins`",
    "special_space": "give schedule rules in a tunefleet.Plugin, through `plugins`",
    "num_tuning_cores": "the workers' own settings decide that",
}
_RUNNERS_OWN = ("f_alloc_argument", "f_run_evaluator", "f_cleanup")


def tune_tir(
    mod: tvm.IRModule | tirx.PrimFunc,
    target: Any,
    work_dir: str,
    max_trials_global: int,
    *,
    max_trials_per_task: int | None = None,
    **options: Any,
) -> Database:
    """`options` are stock's others, and `client`, `device`, `plugins`, `seconds` and `progress`."""
    if not isinstance(mod, tvm.IRModule | tirx.PrimFunc):
        raise BadInput(f"'mod' is a {type(mod).__name__}; give a PrimFunc or an IRModule")
    found = mod.functions_items() if isinstance(mod, tvm.IRModule) else [(None, mod)]
    workloads = [
        {"ir_json": custom_types.save_json(function), "name": name and str(name.name_hint)}
        for name, function in found
        if isinstance(function, tirx.PrimFunc)
    ]
    return _tune(workloads, target, work_dir, max_trials_global, max_trials_per_task, **options)


def tune_relax(
    mod: Any,
    params: Mapping[str, Any] | None,
    target: Any,
    work_dir: str,
    max_trials_global: int,
    max_trials_per_task: int | None = None,
    op_names: Sequence[str] | None = None,
    **options: Any,
) -> Database:
    """`options` are as for `tune_tir`."""
    kernels = tvm_objects.relax_kernels(mod, params)
    chosen = [k for k in kernels if not op_names or any(name in k["name"] for name in op_names)]
    if not chosen:
        names = ", ".join(kernel["name"] for kernel in kernels)
        raise BadInput(f"'op_names' matches no task; the module has {names}")
    return _tune(chosen, target, work_dir, max_trials_global, max_trials_per_task, **options)


def _tune(
    workloads: list[dict[str, Any]],
    target: Any,
    work_dir: str,
    trials: int,
    trials_per_task: int | None,
    /,
    *,
    num_trials_per_iter: int | None = None,
    builder: Any = "local",
    runner: Any = "local",
    database: Any = "json",
    seed: int | None = None,
    client: Client | None = None,
    device: str | None = None,
    plugins: Sequence[PluginLike] = (),
    seconds: float | None = None,
    progress: bool = True,
    **others: Any,
) -> Database:
    _refuse_changed(others)
    fields: dict[str, Any] = {"trials": trials, "seconds": seconds, "seed": seed}
    fields["batch_size"] = num_trials_per_iter
    own = [*plugins, *_from_builder(builder, fields), *_from_runner(runner, fields)]
    destination = _destination(database, work_dir)
    with nullcontext(client) if client else Client() as fleet:
        fields["device"] = targets.class_for(fleet, target, device)
        limited = [workload | {"trials": trials_per_task} for workload in workloads]
        job = fleet.tune(*limited, plugins=own, progress=progress, **fields)
        records.copy_records(job.database(), destination)
    stated, tuned_for = targets.stated_in(target), job.status().tasks[0].target
    if targets.stated_in(tuned_for) != stated:
        advice = f"the kernels were tuned for {tuned_for}; compile with that target for their speed"
        warnings.warn(advice, stacklevel=3)
    return destination


def _refuse_changed(given: Mapping[str, Any]) -> None:
    """Stock's defaults mean only that the tuner may choose."""
    stock = inspect.signature(meta_schedule.tune_tir).parameters
    for name, value in given.items():
        if name not in stock:
            known = {*stock, *inspect.signature(_tune).parameters}
            raise BadInput(f"there is no argument '{name}' ({suggest(name, sorted(known))})")
        if value is not None and not (
            isinstance(value, str | bool) and value == stock[name].default
        ):
            raise _refusal(name, _ADVICE.get(name, "tunefleet has its own search, so leave it out"))


def _from_builder(builder: Any, fields: dict[str, Any]) -> list[Plugin]:
    if isinstance(builder, str) and builder == "local":
        return []
    if not isinstance(builder, LocalBuilder):
        raise _refusal("builder", "give a LocalBuilder, whose functions the build workers then run")
    fields["build_timeout_s"] = builder.timeout_sec
    hooks = private_names.builder_hooks(builder)
    return [Plugin(**hooks)] if any(hooks.values()) else []


def _from_runner(runner: Any, fields: dict[str, Any]) -> list[Plugin]:
    if isinstance(runner, str) and runner == "local":
        return []
    if not isinstance(runner, LocalRunner):
        raise _refusal("runner", "run `tunefleet worker measure` on that device, and give `device`")
    for name in _RUNNERS_OWN:
        if getattr(runner, name) is not None:
            raise _refusal(f"runner.{name}", "give input generators in a tunefleet.Plugin")
    fields["run_timeout_s"] = runner.timeout_sec
    fields["flush_cache"] = runner.evaluator_config.enable_cpu_cache_flush
    initializer = private_names.runner_initializer(runner)
    return [Plugin(initializer=initializer)] if initializer else []


def _destination(database: Any, work_dir: str) -> Database:
    if isinstance(database, Database):
        return database
    if database == "memory":
        return meta_schedule.database.MemoryDatabase()
    if database != "json":
        raise _refusal("database", "give 'json', 'memory' or a Database")
    Path(work_dir).mkdir(parents=True, exist_ok=True)
    return meta_schedule.database.JSONDatabase(work_dir=str(work_dir))


def _refusal(argument: str, advice: str) -> BadInput:
    return BadInput(f"the argument '{argument}' cannot be honoured on the cluster; {advice}")
