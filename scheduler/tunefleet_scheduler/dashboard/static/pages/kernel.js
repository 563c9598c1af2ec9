import { get } from "../api.js";
import { chart, drawSamples } from "../charts.js";
import { empty, figures, h, muted, section, update } from "../dom.js";
import { count, gigaflops, latency, percent, shapeOf, small } from "../format.js";

const ORIGINS = { search: "found by the search", user: "one of the user's own", default: "the default schedule" };

function quantile(sorted, share) {
  const position = share * (sorted.length - 1);
  const [below, above] = [sorted[Math.floor(position)], sorted[Math.ceil(position)]];
  return below + (above - below) * (position % 1);
}

function listing(title, text) {
  // Browsers offer the clipboard only over HTTPS and on loopback.
  const onclick = () => navigator.clipboard.writeText(text);
  const copy = navigator.clipboard && h("button", { class: "quiet", onclick, "aria-label": `Copy the ${title}` }, "Copy");
  return h("section", {}, h("div", { class: "title" }, h("h2", {}, title), copy), h("pre", { tabindex: 0, "aria-label": title }, text));
}

export function showKernel(page, id) {
  page.title = "Kernel";
  update(page.body, empty("Replaying its trace…"));
  page.repeat("load the kernel", async () => {
    const kernel = await get(`kernels/${encodeURIComponent(id)}`);
    const samples = kernel.samples_s.toSorted((left, right) => left - right);
    const [lower, median, upper] = [0.25, 0.5, 0.75].map((share) => quantile(samples, share));
    const plot = chart();
    plot.style.height = "170px";
    page.title = kernel.name;
    page.actions.replaceChildren(kernel.job ? h("a", { class: "button", href: `#/job/${kernel.job}` }, "The job that found it") : "");
    page.body.replaceChildren(
      muted(`Trial ${kernel.id} on ${kernel.device_class}, ${ORIGINS[kernel.origin]}. `,
        kernel.arguments.map((each) => `${each.name} is ${shapeOf(each)} ${each.dtype}`).join(", "), "."),
      figures([
        ["Median time", latency(median)],
        ["GFLOP/s", gigaflops(kernel.flop_count, median)],
        ["Spread (interquartile)", percent((upper - lower) / median)],
        ["Relative error", small(kernel.relative_error)],
        ["Default tolerance", small(kernel.default_rtol)],
      ]),
      section("Timing spread", muted(`${count(samples.length)} samples, from ${kernel.raced ? "its latest final race" : "the search"}.`), plot),
      listing("Trace as Python", kernel.python),
      listing("Scheduled TIR", kernel.tir),
    );
    await drawSamples(plot, samples);
    return false;
  });
}
