import { forget, post, remember, request, signedIn } from "./api.js";
import { dropCharts, redrawCharts } from "./charts.js";
import { Page } from "./page.js";
import { showDevices } from "./pages/devices.js";
import { showJob } from "./pages/job.js";
import { showJobs } from "./pages/jobs.js";
import { showKernel } from "./pages/kernel.js";
import { showNewJob } from "./pages/new_job.js";
import { showRecords } from "./pages/records.js";
import { showSignIn } from "./pages/sign_in.js";

const PAGES = { job: showJob, kernel: showKernel, new: showNewJob, devices: showDevices, records: showRecords };
const THEME = "tunefleet.theme";
const signOutButton = document.getElementById("sign-out");
let page;

// A link's ticket soon expires, so it is exchanged for a token of this browser's own.
async function followSignInLink(ticket) {
  history.replaceState(null, "", "#/");
  const stillValid = signedIn() && (await request("cluster").catch(() => null));
  if (stillValid) return;
  const name = `dashboard-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`;
  remember((await post("tokens", { name, scopes: ["admin"] }, { token: ticket })).token, name);
}

async function route(problem) {
  const ticket = location.hash.match(/^#sign-in=(.*)/)?.[1];
  if (ticket) {
    await followSignInLink(ticket).catch(() => {
      forget();
      problem = "That link has expired. `tunefleet dashboard` on the server prints a new one.";
    });
  }
  if (page) page.isOpen = false;
  dropCharts();
  page = new Page(document.querySelector("main"));
  const [path, query] = location.hash.slice(2).split("?");
  const [name, id] = path.split("/");
  document.querySelector("nav").hidden = signOutButton.hidden = !signedIn();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${name === "job" ? "" : name}` ? "page" : null;
  }
  if (!signedIn()) showSignIn(page, problem, () => route());
  else (Object.hasOwn(PAGES, name) ? PAGES[name] : showJobs)(page, id, new URLSearchParams(query));
}

signOutButton.onclick = async () => {
  const made = signedIn()?.made;
  if (made) await request(`tokens/${made}`, { method: "DELETE" }).catch(() => {});
  forget();
  route();
};

document.getElementById("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME, (root.theme = isDark ? "light" : "dark"));
  redrawCharts();
};

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
addEventListener("hashchange", () => route());
addEventListener("refused", () => route("The server no longer accepts that token. Sign in again."));
route();
