import { get, serverTime } from "../api.js";
import { badge, bar, empty, h, table, update } from "../dom.js";
import { count, moment, percent, speedUpOf, timeLeft, times } from "../format.js";
import { form, input } from "../forms.js";
import { isActive, shareDone } from "../job_sections.js";

const COLUMNS = [
  ["Job", (job) => h("a", { href: `#/job/${job.id}` }, job.name), "wraps"],
  ["State", (job) => badge(job.state)],
  ["Progress", progress, "wraps"],
  ["Trials", (job) => count(job.trials), "number"],
  ["Time left", timeLeft, "number"],
  ["Speed-up", speedUp, "number"],
  ["Submitted", (job) => moment(job.created_at)],
  ["By", (job) => job.token_name, "wraps"],
];
const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];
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
  return [times(ratio), ratio && h("div", { class: "muted" }, ` vs ${baseline}${isActive(job) ? " so far" : ""}`)];
}

function progress(job) {
  if (isActive(job) && !job.waiting_for) return bar(shareDone(job), percent(shareDone(job)));
  const failure = job.error && "open it to see why";
  return h("span", { class: "muted" }, isActive(job) ? `waiting for ${job.waiting_for}` : (failure ?? ENDINGS[job.stop_reason]));
}

function filters(query, onChange) {
  const states = STATES.map((state) => h("option", { selected: state === query.get("state") }, state));
  const controls = {
    name: input({ type: "search", maxlength: 200, value: query.get("name"), "aria-label": "Name", placeholder: "A part of the name" }),
    token: input({ maxlength: 200, value: query.get("token"), "aria-label": "Submitted by", placeholder: "Submitted by" }),
    state: h("select", { "aria-label": "State", onchange: onChange }, h("option", { value: "" }, "Any state"), states),
  };
  return {
    element: form(onChange, h("div", { class: "actions" }, Object.values(controls), h("button", {}, "Filter"))),
    read: () => Object.fromEntries(Object.entries(controls).map(([name, { value }]) => [name, value.trim()]).filter(([, value]) => value)),
  };
}

export function showJobs(page, _, query) {
  const [list, filter] = [h("div", {}, empty("Loading the jobs…")), filters(query, apply)];
  let [wanted, before] = [filter.read(), Number(query.get("before"))];
  const linkTo = (more) => `#/?${new URLSearchParams({ ...wanted, ...more })}`;

  function apply() {
    [wanted, before] = [filter.read(), 0];
    history.replaceState(null, "", linkTo());
    page.attempt("list the jobs", refresh);
  }

  async function refresh() {
    const asked = wanted;
    const { items, next } = await get(`jobs?${new URLSearchParams({ ...asked, limit: 20, ...(before && { cursor: before }) })}`);
    if (asked !== wanted) return;
    const jobs = items.map((job) => ({ ...job, reported_at: serverTime() }));
    const first = ["No jobs yet. ", h("a", { href: "#/new" }, "Tune an operator"), ", or run ", h("code", {}, "tunefleet submit matmul:m=512,n=512,k=512"), "."];
    update(
      list,
      h("section", {}, jobs.length ? table("Jobs", COLUMNS, jobs) : empty(Object.keys(wanted).length ? "No job matches." : first)),
      h("div", { class: "actions" }, before > 0 && h("a", { href: linkTo() }, "Newest jobs"), next && h("a", { href: linkTo({ before: next }) }, "Older jobs")),
    );
  }

  page.title = "Jobs";
  page.actions.append(h("a", { class: "button primary", href: "#/new" }, "New job"));
  page.body.append(filter.element, list);
  page.repeat("list the jobs", refresh);
}
