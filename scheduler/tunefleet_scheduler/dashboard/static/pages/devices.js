import { all, get } from "../api.js";
import { badge, bar, empty, h, muted, notice, table, update } from "../dom.js";
import { count, moment, percent } from "../format.js";

const COLUMNS = [
  ["Class", (device) => device.device_class, "wraps"],
  ["Host", (device) => device.host, "wraps"],
  ["Device", (device) => device.name, "wraps"],
  ["State", (device) => badge(device.state)],
  ["Utilisation", utilisation],
  ["Backlog", (device) => count(device.backlog), "number"],
];

function utilisation(device) {
  if (device.state === "offline") return h("span", { class: "muted" }, `last seen ${moment(device.last_seen_at)}`);
  return bar(device.utilisation, percent(device.utilisation));
}

function flowerLink(address) {
  const href = address.startsWith(":") ? `http://${location.hostname}${address}` : address;
  return h("a", { class: "button", href, target: "_blank", rel: "noopener" }, "Queues in Flower");
}

export function showDevices(page) {
  page.title = "Devices";
  update(page.body, empty("Loading the devices…"));
  page.repeat("list the devices", async () => {
    const [devices, cluster] = await Promise.all([all("devices"), get("cluster")]);
    const none = empty("No devices yet. Offer one with ", h("code", {}, "tunefleet worker measure --device cpu"), ".");
    const legend = "Utilisation is over the last minute or so. Backlog is the trials that the jobs of a class have yet to get.";
    update(page.actions, cluster.flower_url && flowerLink(cluster.flower_url));
    update(
      page.body,
      h("section", {}, devices.length ? [muted(legend), table("Devices", COLUMNS, devices)] : none),
      devices.filter(({ fault }) => fault).map(({ name, host, fault }) =>
        notice("error", `${name} on ${host} takes no work: ${fault}. Run \`tunefleet doctor\` there.`)),
    );
  });
}
