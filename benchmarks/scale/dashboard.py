"""How long the dashboard takes over one job of very many trials, in real Chromium."""

import math
import statistics
import time
from collections import defaultdict
from pathlib import Path

from sqlalchemy import text

from benchmarks.scale.cluster import running
from tests.support import browser
from tests.support.waiting import wait_for

TRIALS = 100_000
_ROUNDS = 5

# Copies of one real trial over ten hours, with made-up times. One in twenty has failed.
_COPY_TRIALS = """
INSERT INTO trials (task_id, job_id, link_id, origin, trace, trace_hash, space, decisions, features,
    packed, outcome, error, relative_error, absolute_error, latency_s, anchor_ratio, predicted_s,
    is_anchor, finished_at)
SELECT task_id, job_id, link_id, origin, trace, 'copy ' || n, space, decisions, features, packed,
    CASE n % 20 WHEN 0 THEN 'run_error' ELSE 'ok' END, CASE n % 20 WHEN 0 THEN 'fault ' || n END,
    relative_error, absolute_error, latency_s, ratio, latency_s * ratio * (0.7 + 0.6 * random()),
    FALSE, finished_at + n * interval '0.36 s'
FROM trials, (SELECT n, 1 + exp(4 * random() * random() - n / 5e4) AS ratio
    FROM generate_series(1, :count) n) made_up
WHERE is_anchor
"""


def times_to_show(folder: Path) -> dict[str, float]:
    """Medians, each from a new browser context, so with nothing cached."""
    with running(folder) as cluster:
        cluster.start_real_services()
        job = cluster.api.job(cluster.submit("matmul:m=256,n=256,k=256", trials=4))
        wait_for(lambda: cluster.api.job(job.id).finished, "the job", math.inf)
        with cluster.database.write() as session:
            session.execute(text(_COPY_TRIALS), {"count": TRIALS - 4})
            session.execute(text("ANALYZE"))
        found = defaultdict(list)
        with browser.chromium() as chromium:
            for _ in range(_ROUNDS):
                with browser.new_page(chromium, cluster.api.url) as page:
                    page.goto(cluster.sign_in_link)
                    page.wait_for_selector("table")
                    started = time.monotonic()
                    page.goto(f"{cluster.api.url}/#/job/{job.id}")
                    for name, shown in (("figures", ".figures"), ("plots", ".pair .point")):
                        page.wait_for_selector(shown)
                        found[name].append(time.monotonic() - started)
                    page.screenshot(path=folder / "job.png", full_page=True)
    return {name: statistics.median(seconds) for name, seconds in found.items()}
