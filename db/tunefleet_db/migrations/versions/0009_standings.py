"""Races belong to their tasks, and what the earlier checks and timings let through is mended."""

import json
from collections import defaultdict
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from alembic import op

from tunefleet.core.conditions import Conditions, default_rtol
from tunefleet.core.ranking import on_one_scale
from tunefleet.core.signatures import Signature

revision = "0009"
down_revision = "0008"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TASKS = sa.table(
    "tasks",
    *map(sa.column, ("id", "workload_id", "default_rtol", "reference_blob")),
    sa.column("conditions", sa.JSON),
)
WORKLOADS = sa.table(
    "workloads", sa.column("id"), sa.column("module_json"), sa.column("signature", sa.JSON)
)


def upgrade() -> None:
    _let_tolerances_outlive_references()
    op.add_column("tasks", sa.Column("integer_bits", sa.JSON()))
    op.add_column("tasks", sa.Column("name", sa.Text()))
    for table, flag in (
        ("trials", "weakly_verified"),
        ("job_tasks", "disturbed"),
        ("models", "disturbed"),
    ):
        op.add_column(
            table, sa.Column(flag, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    _partial_index("trials_weakly_verified", "trials", "task_id", "weakly_verified")
    _correct_impossible_ratios()
    _copy_races(_create_race_results())
    _review_tasks()


def _partial_index(name: str, table: str, column: str, where: str) -> None:
    op.create_index(
        name, table, [column], postgresql_where=sa.text(where), sqlite_where=sa.text(where)
    )


def _let_tolerances_outlive_references() -> None:
    name, rule = (
        "tasks_reference_sets_tolerance",
        "reference_blob IS NULL OR default_rtol IS NOT NULL",
    )
    connection = op.get_bind()
    if connection.dialect.name != "sqlite":
        op.drop_constraint(op.f(name), "tasks")
        op.create_check_constraint(op.f(name), "tasks", rule)
        return
    # SQLite alters no constraint. Rows that refer to a task are content once it is back.
    tasks = sa.Table("tasks", sa.MetaData(), autoload_with=connection)
    tasks.constraints.remove(next(each for each in tasks.constraints if each.name == name))
    tasks.append_constraint(sa.CheckConstraint(rule, name=name))
    op.execute("PRAGMA defer_foreign_keys = ON")
    op.execute("CREATE TABLE tasks_before AS SELECT * FROM tasks")
    op.drop_table("tasks")
    tasks.create(connection)
    op.execute("INSERT INTO tasks SELECT * FROM tasks_before")
    op.drop_table("tasks_before")


def _create_race_results() -> sa.Table:
    parents = {"task_id": "tasks.id", "trial_id": "trials.id", "device_id": "devices.id"}
    table = op.create_table(
        "race_results",
        sa.Column("id", ROW_ID, nullable=False),
        sa.Column("task_id", ROW_ID, nullable=False),
        sa.Column("race", sa.Integer(), nullable=False),
        sa.Column("trial_id", ROW_ID, nullable=False),
        sa.Column("device_id", ROW_ID),
        sa.Column("latency_s", sa.Double()),
        sa.Column("spread", sa.Double()),
        sa.Column("error", sa.Text()),
        sa.Column("standing_s", sa.Double()),
        sa.CheckConstraint(
            "(latency_s IS NULL) <> (error IS NULL)", name=op.f("race_results_timed_or_failed")
        ),
        *(
            sa.ForeignKeyConstraint([column], [parent], name=op.f(f"race_results_{column}_fkey"))
            for column, parent in parents.items()
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("race_results_pkey")),
    )
    for column in ("task_id", "trial_id"):
        op.create_index(op.f(f"race_results_by_{column}"), "race_results", [column])
    _partial_index("race_results_failures", "race_results", "trial_id", "error IS NOT NULL")
    return table


def _correct_impossible_ratios() -> None:
    """Those from one disturbed run of the anchor, which claim a quarter of the time on the clock."""
    anchor_s = """(SELECT anchor.latency_s FROM trials anchor
        WHERE anchor.task_id = trials.task_id AND anchor.is_anchor AND NOT anchor.withdrawn)"""
    op.execute(f"""UPDATE trials SET anchor_ratio = latency_s / {anchor_s}
        WHERE anchor_ratio < 1 AND 4 * anchor_ratio * {anchor_s} < latency_s""")


def _copy_races(race_results: sa.Table) -> None:
    finalists = op.get_bind().execute(
        sa.text("""
        SELECT t.task_id, f.link_id, f.trial_id, f.device_id, f.latency_s, f.spread, f.error,
            t.anchor_ratio
        FROM finalists f JOIN trials t ON t.id = f.trial_id
            JOIN job_tasks k ON k.id = f.link_id JOIN jobs j ON j.id = k.job_id
        WHERE f.latency_s IS NOT NULL OR f.error IS NOT NULL
        ORDER BY t.task_id, coalesce(j.stop_reason, '') <> 'reused', f.link_id""")
    )
    for _, of_task in groupby(finalists.mappings().all(), lambda row: row["task_id"]):
        rows = [dict(row) for row in of_task]
        races: dict[int, dict[int, float]] = defaultdict(dict)
        ratios = {row["trial_id"]: row.pop("anchor_ratio") for row in rows}
        for row in rows:
            times = races[row.pop("link_id")]
            times |= {row["trial_id"]: row["latency_s"]} if row["latency_s"] else {}
            row["race"] = len(races)
        standing_s = on_one_scale(races.values(), ratios)
        for row in reversed(rows):
            row["standing_s"] = row["latency_s"] and standing_s.pop(row["trial_id"], None)
        op.bulk_insert(race_results, rows)


def _review_tasks() -> None:
    """Small integers, or a tolerance from an absurd count of operations, made a check weak."""
    connection = op.get_bind()
    query = sa.select(TASKS, WORKLOADS.c.signature).join(
        WORKLOADS, WORKLOADS.c.id == TASKS.c.workload_id
    )
    for task in connection.execute(query).all():
        if not task.signature:
            continue
        signature, own = (
            Signature.model_validate(task.signature),
            WORKLOADS.c.id == task.workload_id,
        )
        if is_miscounted := signature.flop_count and _has_varying_loop(
            connection.execute(sa.select(WORKLOADS.c.module_json).where(own)).scalar_one()
        ):
            signature = signature.model_copy(update={"flop_count": 0})
            connection.execute(
                WORKLOADS.update().where(own).values(signature=task.signature | {"flop_count": 0})
            )
        drawn = Conditions.model_validate(task.conditions).drawn_integers(signature)
        has_wide_integers = any(
            signature.arguments[n].dtype not in ("int8", "uint8") for n in drawn
        )
        rtol = default_rtol(signature)
        if has_wide_integers or (is_miscounted and (task.default_rtol or 0) > rtol):
            _verify_again(task.id, task.reference_blob)
        if is_miscounted or task.default_rtol is None:
            connection.execute(
                TASKS.update().where(TASKS.c.id == task.id).values(default_rtol=rtol)
            )


def _verify_again(task_id: int, reference: str | None) -> None:
    for statement in (
        "UPDATE trials SET weakly_verified = TRUE WHERE task_id = :task AND relative_error IS NOT NULL",
        "UPDATE tasks SET reference_blob = NULL WHERE id = :task",
        """UPDATE batches SET state = 'waiting', worker_id = NULL, lease_expires_at = NULL
            WHERE finished_at IS NULL AND link_id IN (SELECT id FROM job_tasks WHERE task_id = :task)""",
        """DELETE FROM blobs WHERE key = :reference AND NOT uploaded
            AND NOT EXISTS (SELECT 1 FROM tasks WHERE reference_blob = :reference)""",
    ):
        op.get_bind().execute(sa.text(statement), {"task": task_id, "reference": reference})


def _has_varying_loop(module_json: str) -> bool:
    nodes = json.loads(module_json)["nodes"]

    def is_constant(node: dict[str, Any]) -> bool:
        if node["type"] == "ir.IntImm":
            return True
        operands = [node["data"][name] for name in ("a", "b", "value") if name in node["data"]]
        return node["type"].startswith("prim.") and all(is_constant(nodes[n]) for n in operands)

    return any(
        node["type"] == "tirx.While"
        or (node["type"] == "tirx.For" and not is_constant(nodes[node["data"]["extent"]]))
        for node in nodes
    )
