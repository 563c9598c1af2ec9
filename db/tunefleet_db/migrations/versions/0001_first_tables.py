"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "blobs",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("uploaded", sa.Boolean(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("blobs_pkey")),
    )
    op.create_table(
        "device_classes",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("hardware", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("device_classes_pkey")),
    )
    op.create_table(
        "jobs",
        sa.Column("number", ID, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("spec", sa.JSON(), nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("task_set", sa.Text(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("trial_budget", sa.Integer(), nullable=True),
        sa.Column("seconds", sa.Double(), nullable=True),
        sa.Column("rtol", sa.Double(), nullable=True),
        sa.Column("atol", sa.Double(), nullable=False),
        sa.Column("build_timeout_s", sa.Double(), nullable=False),
        sa.Column("run_timeout_s", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("stop_reason", sa.Text(), nullable=True),
        sa.Column("trials_reserved", sa.Integer(), nullable=False),
        sa.Column("trials_reused", sa.Integer(), nullable=False),
        sa.Column("warnings", sa.JSON(), nullable=False),
        sa.Column("error_code", sa.Text(), nullable=True),
        sa.Column("error_message", sa.Text(), nullable=True),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("started_at", TIME, nullable=True),
        sa.Column("finished_at", TIME, nullable=True),
        sa.CheckConstraint(
            "(state = 'failed') = (error_code IS NOT NULL)", name=op.f("jobs_failed_says_why")
        ),
        sa.CheckConstraint(
            "(state IN ('queued', 'running')) = (finished_at IS NULL)",
            name=op.f("jobs_ended_has_a_time"),
        ),
        sa.CheckConstraint(
            "state IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')",
            name=op.f("jobs_state_is_known"),
        ),
        sa.CheckConstraint(
            "stop_reason IN ('trials', 'seconds', 'converged', 'exhausted', 'cancelled', 'reused')",
            name=op.f("jobs_stop_reason_is_known"),
        ),
        sa.CheckConstraint(
            "trials_reserved >= 0 AND (trial_budget IS NULL OR trials_reserved <= trial_budget)",
            name=op.f("jobs_budget_is_a_ceiling"),
        ),
        sa.PrimaryKeyConstraint("number", name=op.f("jobs_pkey")),
        sa.UniqueConstraint("id", name=op.f("jobs_unique_id")),
        sa.UniqueConstraint("idempotency_key", name=op.f("jobs_unique_idempotency_key")),
    )
    op.create_index(
        "jobs_active",
        "jobs",
        ["number"],
        unique=False,
        postgresql_where=sa.text("finished_at IS NULL"),
        sqlite_where=sa.text("finished_at IS NULL"),
    )
    op.create_index(op.f("jobs_by_task_set"), "jobs", ["task_set"], unique=False)
    op.create_table(
        "workloads",
        sa.Column("id", ID, nullable=False),
        sa.Column("structural_hash", sa.Text(), nullable=False),
        sa.Column("tvm_version", sa.Text(), nullable=False),
        sa.Column("plugin_set", sa.Text(), nullable=False),
        sa.Column("ordinal", sa.Integer(), nullable=False),
        sa.Column("family", sa.Text(), nullable=False),
        sa.Column("module_json", sa.Text(), nullable=False),
        sa.Column("signature", sa.JSON(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("workloads_pkey")),
        sa.UniqueConstraint(
            "structural_hash",
            "tvm_version",
            "plugin_set",
            "ordinal",
            name=op.f("workloads_unique_structural_hash"),
        ),
    )
    op.create_index(op.f("workloads_by_family"), "workloads", ["family"], unique=False)
    op.create_table(
        "devices",
        sa.Column("id", ID, nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("class_name", sa.Text(), nullable=False),
        sa.Column("cores", sa.JSON(), nullable=False),
        sa.Column("last_seen_at", TIME, nullable=False),
        sa.ForeignKeyConstraint(
            ["class_name"], ["device_classes.name"], name=op.f("devices_class_name_fkey")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("devices_pkey")),
        sa.UniqueConstraint("host", "name", "class_name", name=op.f("devices_unique_host")),
    )
    op.create_table(
        "tasks",
        sa.Column("id", ID, nullable=False),
        sa.Column("workload_id", ID, nullable=False),
        sa.Column("class_name", sa.Text(), nullable=False),
        sa.Column("conditions_key", sa.Text(), nullable=False),
        sa.Column("conditions", sa.JSON(), nullable=False),
        sa.Column("inputs_blob", sa.Text(), nullable=True),
        sa.Column("reference_blob", sa.Text(), nullable=True),
        sa.Column("default_rtol", sa.Double(), nullable=True),
        sa.Column("leased_by", sa.Text(), nullable=True),
        sa.Column("lease_expires_at", TIME, nullable=True),
        sa.CheckConstraint(
            "(reference_blob IS NULL) = (default_rtol IS NULL)",
            name=op.f("tasks_reference_sets_tolerance"),
        ),
        sa.ForeignKeyConstraint(
            ["class_name"], ["device_classes.name"], name=op.f("tasks_class_name_fkey")
        ),
        sa.ForeignKeyConstraint(
            ["inputs_blob"], ["blobs.key"], name=op.f("tasks_inputs_blob_fkey")
        ),
        sa.ForeignKeyConstraint(
            ["reference_blob"], ["blobs.key"], name=op.f("tasks_reference_blob_fkey")
        ),
        sa.ForeignKeyConstraint(
            ["workload_id"], ["workloads.id"], name=op.f("tasks_workload_id_fkey")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("tasks_pkey")),
        sa.UniqueConstraint(
            "workload_id", "class_name", "conditions_key", name=op.f("tasks_unique_workload_id")
        ),
    )
    op.create_index(op.f("tasks_by_inputs_blob"), "tasks", ["inputs_blob"], unique=False)
    op.create_index(op.f("tasks_by_reference_blob"), "tasks", ["reference_blob"], unique=False)
    op.create_table(
        "job_tasks",
        sa.Column("id", ID, nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("weight", sa.Double(), nullable=False),
        sa.Column("alternatives", sa.Integer(), nullable=False),
        sa.Column("argument_names", sa.JSON(), nullable=False),
        sa.Column("own_traces", sa.JSON(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("stop_reason", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("trials_reserved", sa.Integer(), nullable=False),
        sa.CheckConstraint(
            "state <> 'failed' OR error IS NOT NULL", name=op.f("job_tasks_failed_says_why")
        ),
        sa.CheckConstraint(
            "state IN ('searching', 'stopped', 'racing', 'done', 'failed')",
            name=op.f("job_tasks_state_is_known"),
        ),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name=op.f("job_tasks_job_id_fkey"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name=op.f("job_tasks_task_id_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("job_tasks_pkey")),
        sa.UniqueConstraint("job_id", "name", name=op.f("job_tasks_unique_job_id")),
    )
    op.create_index(op.f("job_tasks_by_task_id"), "job_tasks", ["task_id"], unique=False)
    op.create_table(
        "workers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("slots", sa.Integer(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=False),
        sa.Column("supervisor_pid", sa.Integer(), nullable=True),
        sa.Column("device_id", ID, nullable=True),
        sa.Column("expires_at", TIME, nullable=False),
        sa.CheckConstraint("stage IN ('build', 'measure')", name=op.f("workers_stage_is_known")),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name=op.f("workers_device_id_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("workers_pkey")),
    )
    op.create_table(
        "batches",
        sa.Column("id", ID, nullable=False),
        sa.Column("link_id", ID, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("losses", sa.Integer(), nullable=False),
        sa.Column("worker_id", sa.Text(), nullable=True),
        sa.Column("lease_expires_at", TIME, nullable=True),
        sa.Column("binary_blob", sa.Text(), nullable=True),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("sent_at", TIME, nullable=True),
        sa.Column("finished_at", TIME, nullable=True),
        sa.CheckConstraint(
            "(state = 'claimed') = (worker_id IS NOT NULL AND lease_expires_at IS NOT NULL)",
            name=op.f("batches_claim_has_a_lease"),
        ),
        sa.CheckConstraint(
            "(state IN ('done', 'cancelled')) = (finished_at IS NOT NULL)",
            name=op.f("batches_ended_has_a_time"),
        ),
        sa.CheckConstraint(
            "kind IN ('trials', 'reference', 'race', 'export', 'check')",
            name=op.f("batches_kind_is_known"),
        ),
        sa.CheckConstraint("stage IN ('build', 'measure')", name=op.f("batches_stage_is_known")),
        sa.CheckConstraint(
            "state <> 'sent' OR sent_at IS NOT NULL", name=op.f("batches_sent_has_a_time")
        ),
        sa.CheckConstraint(
            "state IN ('waiting', 'sent', 'claimed', 'done', 'cancelled')",
            name=op.f("batches_state_is_known"),
        ),
        sa.ForeignKeyConstraint(
            ["binary_blob"], ["blobs.key"], name=op.f("batches_binary_blob_fkey")
        ),
        sa.ForeignKeyConstraint(
            ["link_id"], ["job_tasks.id"], name=op.f("batches_link_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("batches_pkey")),
    )
    op.create_index(op.f("batches_by_binary_blob"), "batches", ["binary_blob"], unique=False)
    op.create_index(op.f("batches_by_link_id"), "batches", ["link_id"], unique=False)
    op.create_index(
        "batches_open",
        "batches",
        ["id"],
        unique=False,
        postgresql_where=sa.text("finished_at IS NULL"),
        sqlite_where=sa.text("finished_at IS NULL"),
    )
    op.create_table(
        "trials",
        sa.Column("id", ID, nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("job_id", sa.Text(), nullable=True),
        sa.Column("link_id", ID, nullable=True),
        sa.Column("batch_id", ID, nullable=True),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("trace", sa.JSON(), nullable=False),
        sa.Column("trace_hash", sa.Text(), nullable=False),
        sa.Column("space", sa.Text(), nullable=True),
        sa.Column("decisions", sa.JSON(), nullable=False),
        sa.Column("features", sa.JSON(), nullable=False),
        sa.Column("predicted_s", sa.Double(), nullable=True),
        sa.Column("binary_blob", sa.Text(), nullable=True),
        sa.Column("packed", sa.JSON(), nullable=False),
        sa.Column("build_s", sa.Double(), nullable=True),
        sa.Column("outcome", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("relative_error", sa.Double(), nullable=True),
        sa.Column("absolute_error", sa.Double(), nullable=True),
        sa.Column("latency_s", sa.Double(), nullable=True),
        sa.Column("anchor_ratio", sa.Double(), nullable=True),
        sa.Column("is_anchor", sa.Boolean(), nullable=False),
        sa.Column("finished_at", TIME, nullable=True),
        sa.CheckConstraint(
            "origin IN ('default', 'user', 'search')", name=op.f("trials_origin_is_known")
        ),
        sa.CheckConstraint(
            "outcome <> 'ok' OR (latency_s IS NOT NULL AND relative_error IS NOT NULL)",
            name=op.f("trials_ok_is_timed_and_verified"),
        ),
        sa.CheckConstraint(
            "outcome = 'ok' OR outcome IS NULL OR error IS NOT NULL",
            name=op.f("trials_failed_says_why"),
        ),
        sa.CheckConstraint(
            "outcome IN ('ok', 'build_error', 'build_timeout', 'run_error', 'run_timeout', 'wrong_result')",
            name=op.f("trials_outcome_is_known"),
        ),
        sa.CheckConstraint(
            "(outcome IS NULL) = (finished_at IS NULL)", name=op.f("trials_outcome_has_a_time")
        ),
        sa.ForeignKeyConstraint(
            ["batch_id"], ["batches.id"], name=op.f("trials_batch_id_fkey"), ondelete="SET NULL"
        ),
        sa.ForeignKeyConstraint(
            ["binary_blob"], ["blobs.key"], name=op.f("trials_binary_blob_fkey")
        ),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name=op.f("trials_job_id_fkey"), ondelete="SET NULL"
        ),
        sa.ForeignKeyConstraint(
            ["link_id"], ["job_tasks.id"], name=op.f("trials_link_id_fkey"), ondelete="SET NULL"
        ),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name=op.f("trials_task_id_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("trials_pkey")),
    )
    op.create_index(op.f("trials_by_batch_id"), "trials", ["batch_id"], unique=False)
    op.create_index(op.f("trials_by_binary_blob"), "trials", ["binary_blob"], unique=False)
    op.create_index("trials_by_job", "trials", ["job_id", "id"], unique=False)
    op.create_index("trials_by_link", "trials", ["link_id", "outcome"], unique=False)
    op.create_index("trials_by_speed", "trials", ["task_id", "anchor_ratio"], unique=False)
    op.create_index(
        "trials_defaults",
        "trials",
        ["task_id"],
        unique=False,
        postgresql_where=sa.text("origin = 'default'"),
        sqlite_where=sa.text("origin = 'default'"),
    )
    op.create_index(
        "trials_never_twice",
        "trials",
        ["task_id", "trace_hash"],
        unique=True,
        postgresql_where=sa.text(
            "origin <> 'default' AND (outcome IS NULL OR outcome NOT IN ('build_timeout', 'run_timeout'))"
        ),
        sqlite_where=sa.text(
            "origin <> 'default' AND (outcome IS NULL OR outcome NOT IN ('build_timeout', 'run_timeout'))"
        ),
    )
    op.create_index(
        "trials_one_anchor",
        "trials",
        ["task_id"],
        unique=True,
        postgresql_where=sa.text("is_anchor"),
        sqlite_where=sa.text("is_anchor"),
    )
    op.create_index(
        "trials_with_binaries",
        "trials",
        ["task_id"],
        unique=False,
        postgresql_where=sa.text("binary_blob IS NOT NULL"),
        sqlite_where=sa.text("binary_blob IS NOT NULL"),
    )
    op.create_table(
        "finalists",
        sa.Column("link_id", ID, nullable=False),
        sa.Column("trial_id", ID, nullable=False),
        sa.Column("latency_s", sa.Double(), nullable=True),
        sa.Column("spread", sa.Double(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.CheckConstraint(
            "latency_s IS NULL OR error IS NULL", name=op.f("finalists_timed_or_failed")
        ),
        sa.ForeignKeyConstraint(
            ["link_id"], ["job_tasks.id"], name=op.f("finalists_link_id_fkey"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["trial_id"], ["trials.id"], name=op.f("finalists_trial_id_fkey")),
        sa.PrimaryKeyConstraint("link_id", "trial_id", name=op.f("finalists_pkey")),
    )
    op.create_index(op.f("finalists_by_trial_id"), "finalists", ["trial_id"], unique=False)
    op.create_table(
        "measurements",
        sa.Column("id", ID, nullable=False),
        sa.Column("trial_id", ID, nullable=False),
        sa.Column("device_id", ID, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("samples_s", sa.JSON(), nullable=False),
        sa.Column("anchor_samples_s", sa.JSON(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.ForeignKeyConstraint(
            ["device_id"], ["devices.id"], name=op.f("measurements_device_id_fkey")
        ),
        sa.ForeignKeyConstraint(
            ["trial_id"], ["trials.id"], name=op.f("measurements_trial_id_fkey")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("measurements_pkey")),
    )
    op.create_index(op.f("measurements_by_trial_id"), "measurements", ["trial_id"], unique=False)
