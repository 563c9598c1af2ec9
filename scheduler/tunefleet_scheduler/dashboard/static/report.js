import { loadCharts } from "./charts.js";
import { jobSections } from "./job_sections.js";

const report = JSON.parse(document.getElementById("data").textContent);
const plot = () => shown.showProgress(report.job, report.progress[shown.selectedTask()]);
const shown = jobSections((task) => task.name, plot);
document.getElementById("results").replaceChildren(...shown.elements);
shown.showJob(report.job, (task) => task.name in report.progress);
shown.showSummary(report.summary);
shown.showProfile(report.profile);

const packed = Uint8Array.from(atob(document.getElementById("library").textContent), (c) => c.charCodeAt(0));
const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
const source = await new Response(unpacked, { headers: { "Content-Type": "text/javascript; charset=utf-8" } }).blob();
await loadCharts(URL.createObjectURL(source));
await plot();
