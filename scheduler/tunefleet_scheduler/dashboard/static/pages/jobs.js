import { get } from "../api.js";
import { badge, bar, empty, h, table, update } from "../dom.js";
import { count, duration, moment, percent, speedUpOf, times } from "../format.js";
import { isActive, shareDone } from "../job_sections.js";

const COLUMNS = [
  ["Job", (job) => h("a", { href: `#/job/${job.id}` }, job.name), "wraps"],
  ["State", (job) => badge(job.state)],
  ["Progress", progress, "wraps"],
  ["Trials", (job) => count(job.trials), "number"],
  ["Time left", (job) => duration(job.seconds_left), "number"],
  ["Speed-up", speedUp, "number"],
  ["Submitted", (job) => moment(job.created_at)],
];
const ENDINGS = {
  trials: "its trials are spent",
  seconds: "its time ran out",
  converged: "it stopped improving",
  exhausted: "nothing was left to try",
  reused: "an earlier job had the answer",
  cancelled: "its results so far are kept",
};

function speedUp(job) {
  const { ratio, baseline } = speedUpOf(job);
  return [times(ratio), ratio && h("span", { class: "muted" }, ` vs ${baseline}`)];
}

function progress(job) {
  if (isActive(job) && !job.waiting_for) return bar(shareDone(job), percent(shareDone(job)));
  const failure = job.error && "open it to see why";
  return h("span", { class: "muted" }, isActive(job) ? `waiting for ${job.waiting_for}` : (failure ?? ENDINGS[job.stop_reason]));
}

export function showJobs(page, _, query) {
  const before = Number(query.get("before"));
  page.title = "Jobs";
  page.actions.append(h("a", { class: "button primary", href: "#/new" }, "New job"));
  update(page.body, empty("Loading the jobs…"));
  page.repeat("list the jobs", async () => {
    const { items, next } = await get(`jobs?limit=20${before ? `&cursor=${before}` : ""}`);
    const none = empty("No jobs yet. ", h("a", { href: "#/new" }, "Tune an operator"), ", or run ",
      h("code", {}, "tunefleet submit matmul:m=512,n=512,k=512"), ".");
    update(
      page.body,
      h("section", {}, items.length ? table("Jobs", COLUMNS, items) : none),
      h("div", { class: "actions" }, before > 0 && h("a", { href: "#/" }, "Newest jobs"),
        next && h("a", { href: `#/?before=${next}` }, "Older jobs")),
    );
  });
}
