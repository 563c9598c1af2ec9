import { download, get } from "../api.js";
import { chart, drawSamples } from "../charts.js";
import { empty, figures, h, muted, section, update } from "../dom.js";
import { counted, gigaflops, latency, percent, shapeOf, small, times } from "../format.js";

const ORIGINS = { search: "found by the search", user: "one of the user's own", default: "the default schedule" };

function listing(page, title, text) {
  const shown = h("pre", { tabindex: 0, "aria-label": title }, text);
  // Browsers offer the clipboard only over HTTPS and on loopback.
  const copy = async () => {
    if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => "Copied");
    getSelection().selectAllChildren(shown);
    return "Selected: copy it now";
  };
  const button = page.button("Copy", `copy the ${title}`, copy, { class: "quiet", "aria-label": `Copy the ${title}` });
  return h("section", {}, h("div", { class: "title" }, h("h2", {}, title), button), shown);
}

export function showKernel(page, id) {
  const path = `kernels/${encodeURIComponent(id)}`;
  page.title = "Kernel";
  update(page.body, empty("Replaying its trace…"));
  page.repeat("load the kernel", async () => {
    const kernel = await get(path);
    const plot = chart();
    plot.style.height = "170px";
    page.title = kernel.name;
    page.actions.replaceChildren(
      kernel.job ? h("a", { class: "button", href: `#/job/${kernel.job}` }, "The job that found it") : "",
      page.button("Download this kernel", "download the kernel", () => download(`${path}/export`, `${kernel.name}-${kernel.id}.zip`), { class: "primary" }),
    );
    page.body.replaceChildren(
      muted(`Trial ${kernel.id} on ${kernel.device_class}, ${ORIGINS[kernel.origin]}. `,
        kernel.arguments.map((each) => `${each.name} is ${shapeOf(each)} ${each.dtype}`).join(", "), "."),
      figures([
        [kernel.spread == null ? "Time, not from a race" : "Time", latency(kernel.latency_s)],
        ["Speed-up vs default", times(kernel.default_latency_s / kernel.latency_s)],
        ["GFLOP/s", gigaflops(kernel.flop_count, kernel.latency_s)],
        kernel.spread != null && ["Spread (interquartile)", percent(kernel.spread)],
        ["Relative error", small(kernel.relative_error)],
        ["Default tolerance", small(kernel.default_rtol)],
      ]),
      section(
        "Timing spread",
        muted(`${counted(kernel.samples_s.length, "sample")} from ${kernel.raced ? "its latest final race" : "the search"}, with any drift in the machine's speed.`),
        plot,
      ),
      listing(page, "Trace as Python", kernel.script),
      listing(page, "Scheduled TIR", kernel.tir),
    );
    await drawSamples(plot, kernel.samples_s);
    return false;
  });
}
