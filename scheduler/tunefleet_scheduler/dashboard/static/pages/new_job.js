import { all, get, post } from "../api.js";
import { empty, h, notice, section, update } from "../dom.js";
import { Mistake, field, filePicker, forgetDrafts, form, grid, input, kept, select } from "../forms.js";
import { announce, reportIfSignedOut } from "../page.js";
import { modelSource } from "../sources/model.js";
import { operatorSource } from "../sources/operator.js";
import { scriptSource } from "../sources/script.js";
import { uploadAll } from "../sources/uploads.js";

// The form outlives its page, so that nothing that was typed or chosen is lost.
let draft;

export function forgetDraft() {
  draft = null;
  forgetDrafts();
}

function sourcePicker(sources) {
  const slot = h("div");
  const stored = kept("source", select(Object.keys(sources)));
  const choose = (name) => {
    stored.value = name;
    stored.dispatchEvent(new Event("input"));
    slot.replaceChildren(h("div", {}, sources[name].content));
  };
  const radio = (name) =>
    h("label", {}, input({ type: "radio", name: "source", checked: name === stored.value, onchange: () => choose(name) }), ` ${name}`);
  choose(stored.value);
  return {
    element: h("section", {}, h("fieldset", {}, h("legend", {}, "What to tune"), Object.keys(sources).map(radio)), slot),
    chosen: () => sources[stored.value],
  };
}

// A job whose answer was lost is sent again under the same key, and so is not started twice.
function sender() {
  let unanswered;
  return async (job) => {
    const body = JSON.stringify(job);
    if (unanswered?.body !== body) unanswered = { body, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
    const started = await post("jobs", job, { headers: { "Idempotency-Key": unanswered.key } });
    unanswered = null;
    return started;
  };
}

function jobForm(operators, classes, limits) {
  const sources = { "An operator": operatorSource(operators), "A script": scriptSource(limits), "A model": modelSource(limits) };
  const [what, sendOnce] = [sourcePicker(sources), sender()];
  const settings = {
    device: select(classes, { class: "long" }),
    seconds: input({ type: "number", min: 0, step: "any", value: 30 }),
    trials: input({ type: "number", min: 1 }),
    name: input({ maxlength: 200 }),
  };
  for (const [name, control] of Object.entries(settings)) kept(name, control);
  const plugins = filePicker({ accept: ".py", multiple: true, limit: limits.plugin });
  const [button, status] = [h("button", { class: "primary" }, "Start tuning"), h("span", { class: "muted", role: "status" })];
  const alert = h("div", { tabindex: -1 });

  async function send(source) {
    const given = Object.entries(settings).map(([name, control]) => [name, control.value.trim()]);
    const { workload, ...more } = await source.read();
    const names = Object.fromEntries((await uploadAll(plugins)).map(({ id, name }) => [id, name]));
    const fields = { ...Object.fromEntries(given.filter(([, value]) => value)), ...more };
    const job = await sendOnce({ ...fields, workloads: [workload], plugins: Object.keys(names), plugin_names: names });
    if (job.error?.code === "plugin_failed") throw new Mistake(plugins, job.error.message);
    return job;
  }

  function mistakesIn(error, source) {
    const controlFor = (name) => (Object.hasOwn(settings, name) ? settings[name] : source.controlFor(name.replace(/^workloads\[0\]\./, "")));
    const found = (error.causes ?? []).map(({ field: name, cause }) => new Mistake(controlFor(name), cause));
    return error instanceof Mistake ? [error] : found;
  }

  function refuse(error, source) {
    const mistakes = mistakesIn(error, source);
    const lines = mistakes.map(({ control, message }) => (control ? `${control.label}: ${message}` : message));
    const text = `Could not submit the job. ${lines.join("\n") || error.message}`;
    for (const { control, message } of mistakes) control?.refuse(message);
    update(alert, notice("error", text));
    if (element.isConnected) (mistakes.find(({ control }) => control)?.control ?? alert).focus();
    else announce(notice("error", text, " ", h("a", { href: "#/new" }, "Back to the form")));
    reportIfSignedOut(error);
  }

  async function submit() {
    if (button.ariaDisabled) return;
    const source = what.chosen();
    // A disabled button would lose the focus.
    button.ariaDisabled = "true";
    for (const control of element.querySelectorAll("[aria-invalid]")) control.refuse(null);
    update(alert);
    update(status, "Sending and reading it. A large model takes a minute.");
    try {
      const { id, name } = await send(source);
      if (element.isConnected) location.hash = `#/job/${id}`;
      else announce(notice("", "The job has started: ", h("a", { href: `#/job/${id}` }, name)));
    } catch (error) {
      refuse(error, source);
    }
    button.ariaDisabled = null;
    update(status);
  }

  const where = grid(
    field("Device class", settings.device),
    field("Seconds", settings.seconds, "The search stops at either limit"),
    field("Trials", settings.trials, "With neither, 256 for each task"),
    field("Name", settings.name, "Optional"),
    field("Plugins", plugins, "Optional Python files"),
  );
  const element = form(submit, alert, what.element, section("Where, and for how long", where), h("div", { class: "actions" }, button, status));
  const offer = (names) => settings.device.append(...names.filter((name) => !classes.includes(name) && classes.push(name)).map((name) => h("option", {}, name)));
  return { element, offer };
}

export function showNewJob(page) {
  page.title = "New job";
  page.body.append(draft?.element ?? empty("Loading the catalog…"));
  page.repeat("load the catalog", async () => {
    const [operators, devices, { limits }] = await Promise.all([all("operators"), all("devices"), get("cluster")]);
    const liveFirst = devices.toSorted((left, right) => (left.state === "offline") - (right.state === "offline"));
    const classes = [...new Set(liveFirst.map((device) => device.device_class))];
    if (!classes.length) {
      page.body.replaceChildren(notice("warning", "There is no device to tune for yet. Start one with `tunefleet worker measure --device cpu`."));
      return true;
    }
    (draft ??= jobForm(operators, classes, limits)).offer(classes);
    if (page.isOpen && !draft.element.isConnected) page.body.replaceChildren(draft.element);
    return false;
  });
}
