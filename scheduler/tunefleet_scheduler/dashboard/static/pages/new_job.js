import { all, post } from "../api.js";
import { empty, h, muted, notice, section, update } from "../dom.js";
import { field, form, input, select } from "../forms.js";

const upload = async (file) => (await post("uploads", file)).id;
const grid = (...fields) => h("div", { class: "fields" }, fields);

// `seq=64,128 batch=1`, as the command line takes them.
function pairs(text, example) {
  const entries = text.replace(/\s*([=,])\s*/g, "$1").split(/\s+/).filter(Boolean).map((pair) => pair.split("="));
  if (entries.some((entry) => entry.length !== 2)) throw new Error(`"${text}" cannot be read; write ${example}`);
  return Object.fromEntries(entries);
}

function controlFor(parameter, example) {
  if (parameter.kind === "flag") return input({ type: "checkbox" });
  if (parameter.kind === "layout") return select(["NHWC", "NCHW"]);
  const range = parameter.kind === "fraction" ? { min: 0, step: "any" } : { min: parameter.kind === "count" ? 0 : 1 };
  const suggested = new URLSearchParams(example.split(":")[1].replaceAll(",", "&")).get(parameter.name);
  return input({ type: "number", required: true, value: suggested ?? parameter.default, ...range });
}

function operatorSource(operators) {
  const choice = select(operators.map(({ name }) => name), { onchange: lay });
  const rest = h("div");
  let controls, type;

  function lay() {
    const { parameters, example, dtypes, description } = operators[choice.selectedIndex];
    controls = parameters.map((parameter) => [parameter, controlFor(parameter, example)]);
    type = select(dtypes);
    const fields = controls.map(([parameter, control]) => field(parameter.name, control, parameter.description));
    rest.replaceChildren(muted(description), grid(fields, field("Type", type)));
  }

  lay();
  const valueOf = (control) => (control.type === "checkbox" ? control.checked : control.value);
  const params = () => Object.fromEntries(controls.map(([{ name }, control]) => [name, valueOf(control)]));
  return {
    content: [grid(field("Operator", choice)), rest],
    read: () => ({ op: choice.value, params: params(), dtype: type.value }),
  };
}

function scriptSource() {
  const text = h("textarea", { rows: 14, required: true, spellcheck: "false", wrap: "off" });
  const file = input({ type: "file", accept: ".py", class: "long", onchange: async () => (text.value = (await file.files[0]?.text()) ?? "") });
  const dims = input();
  return {
    content: grid(
      field("TVMScript", text, "Each top-level function is tuned. It is run as Python, so your token needs the code scope.", true),
      field("Or open a file", file),
      field("Dimensions", dims, "If any are symbolic: seq=64,128"),
    ),
    read: () => ({ tvmscript: text.value, filename: file.files[0]?.name, dims: pairs(dims.value, "seq=64,128") }),
  };
}

function modelSource() {
  const [file, shapes] = [input({ type: "file", accept: ".onnx", required: true }), input()];
  return {
    content: grid(
      field("ONNX file", file, "With its weights inside, of up to 512 MiB", true),
      field("Input shapes", shapes, "If any are symbolic: input_ids=1x128 mask=1x128", true),
    ),
    read: async () => ({
      shapes: pairs(shapes.value, "input_ids=1x128"),
      onnx: await upload(file.files[0]),
      filename: file.files[0].name,
    }),
  };
}

function jobForm(page, operators, classes) {
  const sources = { "An operator": operatorSource(operators), "A script": scriptSource(), "A model": modelSource() };
  const slot = h("div");
  let source;
  const choose = (name) => slot.replaceChildren(h("div", {}, (source = sources[name]).content));
  const radio = (name, position) =>
    h("label", {}, input({ type: "radio", name: "source", checked: !position, onchange: () => choose(name) }), ` ${name}`);
  choose("An operator");

  const settings = {
    device: select(classes, { class: "long" }),
    seconds: input({ type: "number", min: 0, step: "any", value: 30 }),
    trials: input({ type: "number", min: 1 }),
    name: input({ maxlength: 200 }),
  };
  const plugins = input({ type: "file", accept: ".py", multiple: true, class: "long" });
  const [button, status] = [h("button", { class: "primary" }, "Start tuning"), h("span", { class: "muted", role: "status" })];

  async function send() {
    const given = Object.entries(settings).map(([name, control]) => [name, control.value.trim()]);
    const job = { ...Object.fromEntries(given.filter(([, value]) => value)), workloads: [await source.read()], plugin_names: {} };
    for (const file of plugins.files) job.plugin_names[await upload(file)] = file.name;
    const { id } = await post("jobs", { ...job, plugins: Object.keys(job.plugin_names) });
    if (page.isOpen) location.hash = `#/job/${id}`;
  }

  async function submit() {
    button.disabled = true;
    update(status, "Sending and reading it. A large model takes a minute.");
    if (await page.attempt("submit the job", send)) scrollTo(0, 0);
    button.disabled = false;
    update(status);
  }

  return form(
    submit,
    h("section", {}, h("fieldset", {}, h("legend", {}, "What to tune"), Object.keys(sources).map(radio)), slot),
    section(
      "Where, and for how long",
      grid(
        field("Device class", settings.device),
        field("Seconds", settings.seconds, "The search stops at either limit"),
        field("Trials", settings.trials, "With neither, 256 for each task"),
        field("Name", settings.name, "Optional"),
        field("Plugins", plugins, "Optional Python files"),
      ),
    ),
    h("div", { class: "actions" }, button, status),
  );
}

export function showNewJob(page) {
  page.title = "New job";
  update(page.body, empty("Loading the catalog…"));
  page.repeat("load the catalog", async () => {
    const [operators, devices] = await Promise.all([all("operators"), all("devices")]);
    const liveFirst = devices.toSorted((left, right) => (left.state === "offline") - (right.state === "offline"));
    const classes = [...new Set(liveFirst.map((device) => device.device_class))];
    const none = notice("warning", "There is no device to tune for yet. Start one with `tunefleet worker measure --device cpu`.");
    page.body.replaceChildren(classes.length ? jobForm(page, operators, classes) : none);
    return !classes.length;
  });
}
