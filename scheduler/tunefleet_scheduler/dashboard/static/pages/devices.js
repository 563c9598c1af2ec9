import { all, get } from "../api.js";
import { badge, bar, empty, h, muted, notice, section, table, update } from "../dom.js";
import { count, moment, percent } from "../format.js";

const COLUMNS = [
  ["Class", (device) => device.device_class, "wraps"],
  ["Host", (device) => device.host, "wraps"],
  ["Device", (device) => device.name, "wraps"],
  ["State", (device) => badge(device.state)],
  ["Utilisation", utilisation],
  ["Backlog", (device) => count(device.backlog), "number"],
];

const billions = (number) => (number == null ? "–" : count(Math.round(number / 1e9)));
const score = (name) => ({ prior }) => prior?.[name].toFixed(2) ?? "–";

const CLASS_COLUMNS = [
  ["Class", (device) => device.device_class, "wraps"],
  ["Peak GFLOP/s", (device) => billions(device.peak_flops), "number"],
  ["Memory, GB/s", (device) => billions(device.bytes_per_s), "number"],
  ["Prior in use", ({ prior }) => (prior?.is_used ? `Its own, from ${count(prior.trials)} trials` : "The shipped one")],
  ["Score of its own", score("score"), "number"],
  ["Of the shipped one", score("shipped_score"), "number"],
  ["Of the estimate alone", score("estimate_score"), "number"],
];

function classes(devices) {
  const cpus = new Map(devices.filter(({ kind }) => kind === "cpu").map((device) => [device.device_class, device]));
  const legend =
    "The prior ranks schedules before they are timed. A class trains its own once it has tuned enough tasks. " +
    "A score is the rank correlation with the times of tasks that were left out: 1 is perfect, and 0 is chance.";
  return cpus.size > 0 && section("Classes of CPUs", muted(legend), table("Classes", CLASS_COLUMNS, [...cpus.values()]));
}

function utilisation(device) {
  if (device.state === "offline") return h("span", { class: "muted" }, `last seen ${moment(device.last_seen_at)}`);
  return bar(device.utilisation, percent(device.utilisation));
}

function flower({ flower_url: address, flower_shows: shows }) {
  if (shows === "nothing") return null;
  const href = address.startsWith(":") ? `http://${location.hostname}${address}` : address;
  const link = h("a", { href, target: "_blank", rel: "noopener" }, "Flower");
  const what = shows === "queues" ? "each worker's tasks and the queues" : "each worker's tasks, but not the queues, which this cluster keeps in a folder";
  return section(
    "Workers",
    muted(link, ` shows ${what}. It has a login of its own: the name is admin, and the password is the admin token, which `,
      h("code", {}, "tunefleet token show"), " prints on the server."),
  );
}

export function showDevices(page) {
  page.title = "Devices";
  update(page.body, empty("Loading the devices…"));
  page.repeat("list the devices", async () => {
    const [devices, cluster] = await Promise.all([all("devices"), get("cluster")]);
    const none = empty("No devices yet. Offer one with ", h("code", {}, "tunefleet worker measure --device cpu"), ".");
    const legend = "Utilisation is over the last minute or so. Backlog is the trials that the jobs of a class have yet to get.";
    update(
      page.body,
      h("section", {}, devices.length ? [muted(legend), table("Devices", COLUMNS, devices)] : none),
      classes(devices),
      flower(cluster),
      devices.filter(({ fault }) => fault).map(({ name, host, fault }) =>
        notice("error", `${name} on ${host} takes no work: ${fault}. Run \`tunefleet doctor\` there.`)),
    );
  });
}
