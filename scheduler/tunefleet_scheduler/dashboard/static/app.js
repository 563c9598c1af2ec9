import { signedIn } from "./api.js";
import { dropCharts, redrawCharts } from "./charts.js";
import { notice } from "./dom.js";
import { Page, announce } from "./page.js";
import { showDevices } from "./pages/devices.js";
import { showJob } from "./pages/job.js";
import { showJobs } from "./pages/jobs.js";
import { showKernel } from "./pages/kernel.js";
import { forgetDraft, showNewJob } from "./pages/new_job.js";
import { showRecords } from "./pages/records.js";
import { showSignIn } from "./pages/sign_in.js";
import { followLink, signOut } from "./signing.js";

const PAGES = { new: showNewJob, devices: showDevices, records: showRecords };
const PAGES_WITH_AN_ID = { job: showJob, kernel: showKernel };
const THEME = "tunefleet.theme";
const signOutButton = document.getElementById("sign-out");
let page;

async function route(problem) {
  const ticket = location.hash.match(/^#sign-in=(.*)/)?.[1];
  if (ticket) problem = await followLink(ticket);
  if (page) page.isOpen = false;
  dropCharts();
  announce(problem && notice("error", problem));
  page = new Page(document.querySelector("main"));
  const [path, query] = location.hash.slice(2).split("?");
  const [name, id] = path.split("/");
  document.querySelector("nav").hidden = signOutButton.hidden = !signedIn();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${name === "job" ? "" : name}` ? "page" : null;
  }
  const pages = id ? PAGES_WITH_AN_ID : PAGES;
  if (!signedIn()) showSignIn(page, () => route());
  else (Object.hasOwn(pages, name) ? pages[name] : showJobs)(page, id, new URLSearchParams(query));
}

signOutButton.onclick = async () => {
  const problem = await signOut();
  if (problem) return announce(notice("error", problem));
  forgetDraft();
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
