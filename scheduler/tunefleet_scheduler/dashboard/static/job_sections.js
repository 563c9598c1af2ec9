// What a job's page and its report both show.
import { canZoom, chart, drawPredictions, drawProgress } from "./charts.js";
import { badge, bar, empty, figures, h, muted, notice, section, table, update } from "./dom.js";
import { count, counted, duration, gigaflops, latency, percent, shapesOf, small, speedUpOf, timeLeft, times, timesOf } from "./format.js";

const STAGES = {
  search: "Searching",
  build: "Building",
  measure: "Verifying and timing",
  reference: "References",
  race: "Final races",
  export: "Building and checking the model",
  check: "Checking plugins",
  queue: "Waiting in queues",
};

export const isActive = (job) => job.finished_at === null;
const spent = (task) => (task.chosen === false ? 0 : (task.calls ?? task.weight) * (timesOf(task).best ?? 0));
const shareOfLimit = ({ share_of_limit: share, bound }) => (bound ? `${percent(share)} of ${bound}` : "–");
const byShare = (job) => job.tasks.toSorted((left, right) => spent(right) - spent(left));

// `reported_at` is by the server's clock.
function elapsed(job) {
  return job.started_at && Math.max(0, new Date(job.finished_at ?? job.reported_at) - new Date(job.started_at)) / 1000;
}

export function shareDone(job) {
  if (!isActive(job)) return 1;
  return job.seconds_left == null ? 0 : elapsed(job) / (elapsed(job) + job.seconds_left);
}

function overview(job) {
  const only = job.tasks.length === 1 ? job.tasks[0] : job.tasks.find((task) => task.chosen);
  const isProvisional = isActive(job);
  const marked = (name) => (isProvisional ? `${name}, so far` : name);
  const budget = isActive(job) && job.trial_budget ? ` of ${count(job.trial_budget)}` : "";
  const { ratio, baseline } = speedUpOf(job);
  const model = job.model?.latency_s ? job.model : null;
  return [
    figures([
      ["State", badge(job.state)],
      [marked(`Speed-up vs ${baseline}`), times(ratio)],
      model ? [marked("Model"), latency(model.latency_s)] : only && [marked("Best"), latency(timesOf(only).best)],
      model?.onnxruntime_latency_s && ["onnxruntime", latency(model.onnxruntime_latency_s)],
      ["Trials", count(job.trials) + budget],
      ["Wall time", duration(elapsed(job))],
      isActive(job) && ["Time left", timeLeft(job)],
    ]),
    job.error && notice("error", job.error.message),
    job.waiting_for && notice("warning", `It is waiting for ${job.waiting_for}.`),
    job.stop_reason === "reused" && notice("", "An earlier job had the answer, so no trials were spent."),
    model && notice("", `${verdict(model)}, with a relative error of ${small(model.relative_error)}.`),
    model?.hint && notice("", model.hint),
    job.warnings.map((warning) => notice("warning", warning)),
  ];
}

const PRECISIONS = { model: "float32", bf16: "bfloat16", int8: "int8", auto: "mixed precision" };

const verdict = ({ precision }) =>
  precision && precision !== "model"
    ? `The model multiplies in ${PRECISIONS[precision]}, and so differs from onnxruntime`
    : "The model matches onnxruntime";

function precisionByLayer({ layers, error }) {
  const columns = [
    ["ONNX node", (layer) => layer.node, "wraps"],
    ["Multiplies in", (layer) => PRECISIONS[layer.precision]],
    ["Its own error", (layer) => small(layer.error), "number"],
  ];
  return [
    error != null && muted(`On the samples that the choice did not use, the outputs' error is ${small(error)}.`),
    table("Layers", columns, layers),
  ];
}

function tasksByShare(job, nameOf) {
  const total = job.tasks.reduce((sum, task) => sum + spent(task), 0);
  const share = (task) =>
    task.chosen === false || task.calls === 0
      ? h("span", { class: "muted" }, "not chosen")
      : spent(task) ? bar(spent(task) / total, percent(spent(task) / total)) : h("span", { class: "muted" }, "not timed");
  const isUnraced = (task) => task.best_latency_s && task.spread === null && !task.record_latency_s;
  const isRetimed = (task) => task.record_latency_s && task.record_latency_s !== task.best_latency_s;
  const best = (task) => [latency(timesOf(task).best), isUnraced(task) ? " *" : isRetimed(task) && " †"];
  const columns = [
    ["Task", nameOf, "wraps"],
    ["Shapes", shapesOf, "wraps"],
    ["Share of the run time", share],
    ["Trials", (task) => count(task.trials), "number"],
    ["Default", (task) => latency(timesOf(task).untuned), "number"],
    ["Best", best, "number"],
    ["Speed-up vs default", (task) => times(timesOf(task).untuned / timesOf(task).best), "number"],
    ["GFLOP/s", (task) => gigaflops(task.flop_count, timesOf(task).best), "number"],
    ["Share of the limit", shareOfLimit, "number"],
  ];
  return [
    table("Tasks", columns, byShare(job)),
    job.tasks.some(isUnraced) && muted("* Provisional: from the search, whose best times tend to be lucky, and not from a final race."),
    job.tasks.some(isRetimed) && muted("† As a later job's race has timed it. This job's export keeps the time from its own."),
  ];
}

const NODES_SHOWN = 4;

function nodesOf({ nodes }) {
  const more = nodes.length > NODES_SHOWN ? ` and ${count(nodes.length - NODES_SHOWN)} more` : "";
  return h("span", { class: "muted" }, nodes.slice(0, NODES_SHOWN).join(", ") + more);
}

function kernelsInARun({ latency_s: whole, unaccounted_s: rest, kernels }) {
  const columns = [
    ["Kernel", (each) => each.kernel, "wraps"],
    ["Share of a run", (each) => bar(each.share, percent(each.share))],
    ["Calls", (each) => count(each.runs), "number"],
    ["Time", (each) => latency(each.latency_s), "number"],
    ["Share of the limit", shareOfLimit, "number"],
    ["ONNX nodes", nodesOf, "wraps"],
  ];
  return [
    muted(`Timed inside runs of ${latency(whole)}. No kernel accounts for ${latency(rest)} of that, or ${percent(rest / whole)}.`),
    table("Profile", columns, kernels),
  ];
}

function stages(summary) {
  const rows = Object.entries(STAGES).filter(([stage]) => summary.stages_s[stage]);
  if (!rows.length) return empty("Nothing has been done for this job yet.");
  const longest = Math.max(...Object.values(summary.stages_s));
  const time = ([stage]) => bar(summary.stages_s[stage] / longest, duration(summary.stages_s[stage]));
  return [
    muted("Stages overlap and may wait for each other's cores, so they add up to more than the wall time."),
    table("Stages", [["Stage", ([, name]) => name], ["Time", time]], rows),
  ];
}

function failures(summary) {
  if (!summary.failures.length) return empty("No trial has failed.");
  return summary.failures.map(({ outcome, count: number, example }) =>
    h(
      "details",
      {},
      h("summary", {}, h("span", { class: "badge failed" }, `${count(number)} × ${outcome}`), ` ${example}`),
      h("pre", {}, example),
    ),
  );
}

// `onSelect` is called when the reader picks another task to plot.
export function jobSections(nameOf, onSelect) {
  const [top, tasks, time, failed, progressNote, predictionNote] = Array.from({ length: 6 }, () => h("div"));
  const [progressChart, predictionChart] = [chart(), chart()];
  const picker = h("select", { "aria-label": "Task to plot", onchange: onSelect, hidden: true });
  const [calls, layers] = [h("div"), h("div")];
  const precision = h("section", { hidden: true }, h("h2", {}, "Precision by layer"), layers);
  const profile = h("section", { hidden: true }, h("h2", {}, "Inside a run of the model"), calls);
  const details = h(
    "div",
    { hidden: true },
    h("section", {}, h("div", { class: "title" }, h("h2", {}, "Best latency over time"), picker), progressNote, progressChart),
    profile,
    precision,
    section("Tasks", tasks),
    h(
      "div",
      { class: "pair" },
      section("How well the cost model predicted", predictionNote, predictionChart),
      section("Where the time went", time),
    ),
    section("Failures by cause", failed),
  );
  progressChart.hidden = predictionChart.hidden = true;
  update(progressNote, empty("Loading the plots…"));

  return {
    elements: [top, details],
    selectedTask: () => picker.value,

    showJob(job, plotted = () => true) {
      update(top, overview(job));
      details.hidden = !job.tasks.length;
      update(tasks, tasksByShare(job, nameOf));
      precision.hidden = !job.model?.layers?.length;
      if (!precision.hidden) update(layers, precisionByLayer(job.model));
      if (!picker.options.length) picker.append(...byShare(job).filter(plotted).map(({ name }) => h("option", {}, name)));
      picker.hidden = picker.options.length < 2;
    },

    showSummary(summary) {
      update(time, stages(summary));
      update(failed, failures(summary));
    },

    showProfile(taken) {
      profile.hidden = !taken;
      if (taken) update(calls, kernelsInARun(taken));
    },

    async showProgress(job, progress) {
      const { trials, timed, predictions, rank_correlation: correlation } = progress;
      const task = job.tasks.find(({ name }) => name === progress.task);
      const { untuned } = timesOf(task);
      const against = untuned ? `The default takes ${latency(untuned)}. ` : "";
      const merged = timed.length + progress.failed_at_s.length < trials;
      const none = isActive(job) ? "Its first trials appear here in a moment." : "This job spent no trials on it.";
      const agreement = correlation == null ? "" : `Rank correlation ${correlation.toFixed(2)}, where 1 is the exact order. `;
      update(progressNote, trials ? muted(`${counted(trials, "trial")}${merged ? "; those that would overlap share a dot" : ""}. ${against}${canZoom() ? "Drag to zoom." : ""}`) : empty(none));
      update(
        predictionNote,
        predictions.length
          ? muted(`${agreement}Only candidates that it favoured are measured.`)
          : empty("It starts predicting once it has learnt from a task's first batch."),
      );
      [progressChart.hidden, predictionChart.hidden] = [!timed.length, !predictions.length];
      if (trials && !timed.length) update(progressNote, empty(`${counted(trials, "trial")}, and none has a time to plot. See the failures below.`));
      if (timed.length) await drawProgress(progressChart, progress, untuned);
      if (predictions.length) await drawPredictions(predictionChart, progress);
    },
  };
}
