"""Imports a stock run, and tunes on from it: python examples/import_database.py WORK_DIR"""

import sys

from tvm.s_tir.meta_schedule.database import JSONDatabase

import tunefleet

with tunefleet.Client() as client:
    imported = client.import_database(sys.argv[1]).wait().status()
    verified = sum(task.outcomes["ok"] for task in imported.tasks)
    print(f"{verified} of {imported.trials} traces are right on this device")

    first = JSONDatabase(work_dir=sys.argv[1], allow_missing=False).get_all_tuning_records()[0]
    job = client.tune(first.workload.mod, trials=4)
    print(f"a new job starts from {job.status().trials_reused} trials")
