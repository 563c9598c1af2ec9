import { download, get, post, serverTime } from "../api.js";
import { loadCharts } from "../charts.js";
import { empty, h, muted, update } from "../dom.js";
import { moment, shapesOf } from "../format.js";
import { isActive, jobSections } from "../job_sections.js";

const nameOf = (task) => (task.best_trial ? h("a", { href: `#/kernel/${task.best_trial}` }, task.name) : task.name);

export async function showJob(page, id) {
  const path = `jobs/${encodeURIComponent(id)}`;
  const sections = jobSections(nameOf, () => page.attempt("plot the task", plot));
  const byline = h("div", {}, empty("Loading the job…"));
  let job;

  async function plot() {
    const task = sections.selectedTask();
    const progress = await get(`${path}/tasks/${encodeURIComponent(task)}/progress`);
    if (task === sections.selectedTask()) await sections.showProgress(job, progress);
  }

  async function cancel() {
    if (confirm("Cancel this job? What it has measured is kept.")) show(await post(`${path}/cancel`));
  }

  function show(latest) {
    const isFirst = !job;
    job = { ...latest, reported_at: serverTime() };
    page.title = job.name;
    const [first, ...others] = job.tasks;
    const where = first ? ` for ${first.device_class}` : "";
    const shapes = first && !others.length && !job.model ? `. It tunes the shapes ${shapesOf(first)}.` : "";
    update(byline, muted(`Job ${job.id}, submitted by ${job.token_name}${where}, ${moment(job.created_at)}${shapes}`));
    const save = () => download(`${path}/export`, `tunefleet-${job.id}.zip`);
    update(
      page.actions,
      page.button("Cancel job", "cancel the job", cancel, { hidden: !isActive(job) }),
      page.button("Download export", "download the export", save, {
        class: "primary",
        disabled: !job.tasks.some((task) => task.file),
      }),
    );
    sections.showJob(job);
    // Apart from the figures above, since a long job's plots take longer and so come less often.
    if (isFirst && job.tasks.length) page.repeat("plot the job", refreshPlots);
  }

  async function refreshPlots() {
    const wasActive = isActive(job);
    const profiled = job.model?.has_profile && get(`${path}/profile`).then(sections.showProfile);
    await Promise.all([loadCharts(), plot(), get(`${path}/summary`).then(sections.showSummary), profiled]);
    return wasActive;
  }

  page.title = "Job";
  page.body.append(byline, ...sections.elements);
  page.repeat("load the job", async () => {
    show(await get(path));
    return isActive(job);
  });
}
