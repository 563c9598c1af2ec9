"""A database as stock MetaSchedule writes one, from its own rules, but with made-up times."""

import tvm
from tvm.s_tir import meta_schedule

from tests.support import kernels
from tunefleet.search.rules.stock import tune_context


def stock_schedules(function, count):
    context = tune_context(kernels.module_of(function), kernels.HARDWARE)
    found = []
    while len(found) < count:
        schedule = context.generate_design_space()[len(found) % 2]
        schedule.enter_postproc()
        if all(postproc.apply(schedule) for postproc in context.space_generator.postprocs):
            found.append(schedule)
    return found


def write_database(folder, function, timed_schedules, target=None):
    folder.mkdir(exist_ok=True)
    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    workload = database.commit_workload(kernels.module_of(function))
    for schedule, seconds in timed_schedules:
        given = tvm.target.Target(target or {"kind": "llvm", "num-cores": 2})
        database.commit_tuning_record(
            meta_schedule.database.TuningRecord(schedule.trace, workload, [seconds], given)
        )
    return folder


def wrong_schedule(function):
    """Of a matmul."""
    schedule = tvm.s_tir.Schedule(kernels.module_of(function))
    schedule.unsafe_set_dtype(schedule.cache_read(schedule.get_sblock("C"), 0, "global"), 0, "int8")
    return schedule
