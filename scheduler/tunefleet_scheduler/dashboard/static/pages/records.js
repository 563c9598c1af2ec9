import { get } from "../api.js";
import { empty, h, muted, table, update } from "../dom.js";
import { gigaflops, latency, shapesOf, times } from "../format.js";
import { form, input } from "../forms.js";

const COLUMNS = [
  ["Kernel", (record) => h("a", { href: `#/kernel/${record.id}` }, record.name), "wraps name"],
  ["Shapes", shapesOf, "wraps"],
  ["Type", (record) => [...new Set(record.arguments.map(({ dtype }) => dtype))].join(", ")],
  ["Class", (record) => record.device_class],
  ["Best", (record) => latency(record.latency_s) + (record.spread === null ? " *" : ""), "number"],
  ["Speed-up vs default", (record) => times(record.record_default_s / record.latency_s), "number"],
  ["GFLOP/s", (record) => gigaflops(record.flop_count, record.latency_s), "number"],
];

export function showRecords(page, _, query) {
  const [search, before] = [query.get("search") ?? "", Number(query.get("before"))];
  const linkTo = (parameters) => `#/records?${new URLSearchParams(parameters)}`;
  const words = input({ type: "search", value: search, maxlength: 200, "aria-label": "Search", placeholder: "A name, job, model, type or size: matmul 512x512 k=64" });
  const results = h("section", {}, empty("Searching…"));
  const submit = () => {
    const shown = location.hash;
    location.hash = linkTo({ search: words.value });
    // The same search again changes no address, but more may have been tuned meanwhile.
    if (location.hash === shown) dispatchEvent(new Event("hashchange"));
  };
  page.title = "Database";
  page.body.append(form(submit, h("div", { class: "actions" }, words, h("button", { class: "primary" }, "Search"))), results);
  words.focus();
  page.repeat("search the database", async () => {
    const { items, next } = await get(`records?${new URLSearchParams({ search, limit: 50, ...(before && { cursor: before }) })}`);
    const none = search ? "Nothing tuned so far matches that. Try fewer words, or " : "Nothing has been tuned yet. To begin, ";
    update(
      results,
      items.length ? table("Records", COLUMNS, items) : empty(none, h("a", { href: "#/new" }, "submit a job"), "."),
      items.some(({ spread }) => spread === null) && muted("* Provisional: from the search, and not from a final race."),
      next && h("div", { class: "actions" }, h("a", { href: linkTo({ search, before: next }) }, "Older records")),
    );
    return false;
  });
}
