import { h } from "./dom.js";
import { latency, unitFor } from "./format.js";

let library;

// It is large, so only a page with a plot asks for it.
export function loadCharts(address = "static/plotly.min.js") {
  library ??= new Promise((resolve, reject) => {
    const onerror = () => {
      library = null;
      reject(new Error("The chart library did not load; reload the page."));
    };
    document.head.append(h("script", { src: address, onload: resolve, onerror }));
  });
  return library;
}

// Under a finger, a swipe must scroll the page.
export const canZoom = () => !matchMedia("(any-pointer: coarse), (max-width: 640px)").matches;

function palette() {
  const probe = document.body.appendChild(h("span", { hidden: true }));
  const colors = {};
  for (const name of ["line", "muted", "accent", "good", "bad"]) {
    probe.style.color = `var(--${name})`;
    colors[name] = getComputedStyle(probe).color;
  }
  probe.remove();
  return colors;
}

// `describe` turns colours into [traces, x axis, y axis], so that a new theme can draw it again.
async function draw(element, description, describe) {
  await loadCharts();
  if (!element.isConnected) return;
  element.redraw = () => draw(element, description, describe);
  element.setAttribute("aria-label", description);
  const colors = palette();
  const [traces, x, y] = describe(colors);
  const axis = ({ title, ...rest }) => ({
    title: { text: title, standoff: 10 },
    gridcolor: colors.line,
    zeroline: false,
    automargin: true,
    ticklabelstandoff: 6,
    fixedrange: !canZoom(),
    ...rest,
  });
  const layout = {
    xaxis: axis(x),
    yaxis: axis(y),
    font: { color: colors.muted, family: "system-ui, sans-serif" },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    margin: { t: 8, r: 8, b: 44, l: 56 },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hovermode: "closest",
    dragmode: canZoom() && "zoom",
    // A refresh keeps the reader's zoom.
    uirevision: description,
  };
  await Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true });
}

export const chart = () => h("div", { class: "chart", role: "img" });
export const redrawCharts = () => document.querySelectorAll(".chart").forEach((each) => each.redraw?.());
export const dropCharts = () => document.querySelectorAll(".js-plotly-plot").forEach((each) => Plotly.purge(each));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawCharts);

function evenTicks(lowest, highest) {
  const unit = 10 ** Math.floor(Math.log10((highest - lowest) / 3));
  const step = unit * [5, 2, 1].find((each) => each * unit <= (highest - lowest) / 3);
  return Array.from({ length: 9 }, (_, n) => step * (Math.ceil(lowest / step) + n));
}

// Plotly's own ticks on a logarithmic axis read as if the axis were linear.
function latencyAxis(title, values) {
  const [lowest, highest] = [Math.min(...values) / 1.15, Math.max(...values) * 1.15];
  const decades = Math.log10(highest / lowest);
  const steps = decades > 3.5 ? [1] : decades > 1 ? [1, 2, 5] : [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8];
  const tickvals = [];
  for (let power = Math.floor(Math.log10(lowest)); 10 ** power < highest; power++) {
    tickvals.push(...steps.map((step) => step * 10 ** power));
  }
  if (decades < 0.3) tickvals.splice(0, Infinity, ...evenTicks(lowest, highest));
  const range = [Math.log10(lowest), Math.log10(highest)];
  return { title, type: "log", range, tickvals, ticktext: tickvals.map(latency) };
}

function series(name, pairs, style) {
  const [x, y] = [0, 1].map((side) => pairs.map((pair) => pair[side]));
  return { type: "scatter", name, x, y, text: y.map(latency), hoverinfo: "text", ...style };
}

const dots = (color, total) => ({
  mode: "markers",
  marker: { color, size: total > 1500 ? 5 : 7, opacity: 0.5 },
});
const guide = (color) => ({ mode: "lines", line: { color, dash: "dot", width: 1.5 } });

export function drawProgress(element, progress, defaultLatency) {
  const { timed, best, failed_at_s: failures } = progress;
  const end = Math.max(...timed.map(([at]) => at), ...failures, 1);
  const values = timed.map(([, seconds]) => seconds);
  // The default is often a hundred times slower, and would flatten the trials.
  const showsDefault = defaultLatency && defaultLatency < 2 * Math.max(...values);
  if (showsDefault) values.push(defaultLatency);
  const top = 1.2 * Math.max(...values);
  const scale = end > 7200 ? ["hours", 3600] : end > 300 ? ["minutes", 60] : ["seconds", 1];
  const along = (pairs) => pairs.map(([at, seconds]) => [at / scale[1], seconds]);
  return draw(element, `Latency of each trial of ${progress.task} over time`, (colors) => [
    [
      series("trial", along(timed), dots(colors.accent, timed.length)),
      series("best so far", along([...best, [end, best.at(-1)[1]]]), {
        mode: "lines",
        line: { color: colors.good, shape: "hv", width: 2.5 },
      }),
      showsDefault && series("default", along([[0, defaultLatency], [end, defaultLatency]]), guide(colors.muted)),
      series("failed, with no time", along(failures.map((at) => [at, top])), {
        mode: "markers",
        marker: { color: colors.bad, symbol: "x", size: 7 },
        hoverinfo: "name",
      }),
    ].filter((trace) => trace?.x?.length),
    { title: `${scale[0]} since the job started`, rangemode: "tozero" },
    latencyAxis("", failures.length ? [...values, top] : values),
  ]);
}

export function drawPredictions(element, progress) {
  const values = progress.predictions.flat();
  const ends = [Math.min(...values), Math.max(...values)];
  return draw(element, `Predicted against measured latency of ${progress.task}`, (colors) => [
    [
      series("trial", progress.predictions, dots(colors.accent, progress.predictions.length)),
      series("exact", ends.map((end) => [end, end]), guide(colors.muted)),
    ],
    latencyAxis("predicted", values),
    latencyAxis("measured", values),
  ]);
}

export function drawSamples(element, samples) {
  const [unit, size] = unitFor(Math.min(...samples));
  return draw(element, "Each timing of the kernel", (colors) => [
    [
      {
        type: "box",
        x: samples.map((seconds) => seconds / size),
        name: "",
        boxpoints: "all",
        pointpos: -1.7,
        hoverinfo: "x",
        marker: { color: colors.accent, size: 6, opacity: 0.6 },
      },
    ],
    { title: `time of one run, in ${unit}`, hoverformat: ".4~r" },
    { title: "", showticklabels: false, showgrid: false },
  ]);
}
