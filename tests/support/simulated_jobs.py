"""Takes jobs through the real scheduler's phases, on a device whose times are made up."""

from tests.support import kernels, rows
from tunefleet.core.libraries import Library
from tunefleet.core.measurements import Measured, Placing, Race
from tunefleet_db.queries import batches, blobs, fleet, jobs, leases, races, results
from tunefleet_db.tables import Job, Link, Trial
from tunefleet_scheduler.api.intake import reuse
from tunefleet_scheduler.control import lifecycle


class Simulation:
    """Each trial has a true time. A device shows it times the `drift` of the moment."""

    def __init__(self, database):
        self.database, self.true_s, self.drift, self.device = database, {}, 1.0, 1
        self.failing = set()
        """The trials that are wrong when they race."""
        self._count = 0

    def new_device(self):
        with self.database.write() as session:
            host = f"host {self.device}"
            self.device = fleet.register_device(
                session, rows.CLASS, kernels.HARDWARE, host, "cpu", [0]
            ).id

    def submit(self, sizes, budget, may_reuse=True):
        """A job with a matmul of each size, which an earlier one may answer."""
        self._count += 1
        job_id = f"job{self._count}"
        for size in sizes:
            link_id = rows.add_job(
                self.database, f"{job_id}-{size}", f"matmul:m={size},n=8,k=8", trial_budget=budget
            )
            with self.database.write() as session:
                link = session.get_one(Link, link_id)
                link.job_id, link.name, link.alternatives = f"{job_id}-{sizes[0]}", f"m{size}", size
                session.flush()
                if size != sizes[0]:
                    session.query(Job).filter_by(id=f"{job_id}-{size}").delete()
        with self.database.write() as session:
            job = jobs.find(session, f"{job_id}-{sizes[0]}")
            job.task_set = reuse.question_of(job, job.links)
            if may_reuse and reuse.answer_to(session, job):
                reuse.answer(session, job)
            return job.id

    def search(self, job_id, true_times, luck=lambda: 1.0):
        """Spends a trial for each time, on the job's tasks in turn."""
        with self.database.read() as session:
            job = jobs.find(session, job_id)
            links = [] if job.stop_reason else [(k.id, k.task_id) for k in job.links]
        for position, (link_id, task_id) in enumerate(links):
            times = true_times[position :: len(links)]
            if times and self._anchor_s(task_id) is None:
                self._measure(link_id, times[:1], None, luck)
                times = times[1:]
            if times:
                self._measure(link_id, times, self._anchor_s(task_id), luck)

    def finish(self, job_id):
        while self.advance(job_id):
            self.run_races(job_id)

    def tune(self, sizes, true_times, may_reuse=True):
        job_id = self.submit(sizes, len(true_times), may_reuse)
        self.search(job_id, true_times)
        self.finish(job_id)
        return job_id

    def cancel(self, job_id):
        with self.database.write() as session:
            jobs.cancel(session, job_id)

    def advance(self, job_id):
        """Whether it has yet to end."""
        with self.database.write() as session:
            job = jobs.find(session, job_id)
            for link in job.links:
                link.task.reference_blob = blobs.put(session, b"reference")
            lifecycle.advance(session, job_id)
            return job.finished_at is None

    def run_races(self, job_id, **verdict):
        with self.database.write() as session:
            for batch in batches.open_batches(session, job_id):
                finalists, held = batches.members(session, batch), leases.lock(session, batch.id)
                unbuilt = [t.id for t in finalists if not t.binary_blob]
                builds = [results.Built(n, 0.1, Library(f"binary {n}".encode())) for n in unbuilt]
                results.record_builds(session, held, builds)
                race = Race([self._placing(trial.id) for trial in finalists], **verdict)
                races.record_race(session, held, self.device, race)

    def _placing(self, trial_id):
        if trial_id in self.failing:
            return Placing(Measured(trial_id, "wrong_result", "wrong this time"))
        seconds = self.true_s[trial_id] * self.drift
        return Placing(rows.timed(trial_id, seconds), seconds, 0.01)

    def _anchor_s(self, task_id):
        with self.database.read() as session:
            anchor = session.query(Trial).filter_by(task_id=task_id, is_anchor=True).first()
            return anchor and self.true_s[anchor.id] * self.drift

    def _measure(self, link_id, times, anchor_s, luck):
        def result(position, trial_id):
            self.true_s[trial_id] = times[position]
            return rows.timed(trial_id, times[position] * self.drift * luck(), anchor_s)

        new = [rows.trial((len(self.true_s), n), space="test") for n in range(len(times))]
        rows.measure(self.database, link_id, new, result, self.device)
