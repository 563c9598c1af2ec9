const NOTHING = "–";
const UNITS = [["s", 1], ["ms", 1e-3], ["µs", 1e-6], ["ns", 1e-9]];

export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${share > 0 && share < 0.1 ? (100 * share).toFixed(1) : Math.round(100 * share)}%`;
export const small = (number) => (number == null ? NOTHING : number && number.toExponential(1));
export const moment = (text) => new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const shapeOf = (argument) => argument.shape.join("×") || "scalar";
export const shapesOf = ({ arguments: tensors }) => tensors.map(shapeOf).join(", ");

export function bytes(size) {
  const power = Math.max(0, Math.min(3, Math.floor(Math.log2(size) / 10)));
  return `${Number((size / 1024 ** power).toPrecision(4))} ${["bytes", "KiB", "MiB", "GiB"][power]}`;
}

export function unitFor(seconds) {
  return UNITS.find(([, size]) => seconds >= 0.9995 * size) ?? UNITS.at(-1);
}

export function latency(seconds) {
  if (seconds == null) return NOTHING;
  const [unit, size] = unitFor(seconds);
  return `${Number((seconds / size).toPrecision(3))} ${unit}`;
}

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function times(ratio) {
  return ratio && Number.isFinite(ratio) ? `${ratio.toFixed((ratio < 100) + (ratio < 2))}×` : NOTHING;
}

// A model's kernels beat their defaults by far more than they beat any runtime.
export const speedUpOf = (job) =>
  job.model ? { ratio: job.model.speed_up, baseline: "onnxruntime" } : { ratio: overDefaults(job.tasks), baseline: "default" };

// As the Database has them, since a later job may have timed the same kernel again.
export const timesOf = (task) =>
  task.record_latency_s ? { best: task.record_latency_s, untuned: task.record_default_s } : { best: task.best_latency_s, untuned: task.default_latency_s };

function overDefaults(tasks) {
  const timed = tasks.filter((task) => task.chosen !== false && timesOf(task).best && timesOf(task).untuned);
  const total = (which) => timed.reduce((sum, task) => sum + task.weight * timesOf(task)[which], 0);
  return timed.length ? total("untuned") / total("best") : null;
}

export const timeLeft = ({ seconds_left: seconds }) => (seconds !== null && seconds < 1 ? "finishing" : duration(seconds));

export function gigaflops(operations, seconds) {
  return operations && seconds ? (operations / seconds / 1e9).toFixed(1) : NOTHING;
}
