import { h, update } from "./dom.js";
import { bytes } from "./format.js";

const DRAFT = "tunefleet.draft.";
let fields = 0;

// `refuse` marks the field, and shows the cause in it until the next attempt.
export function field(label, control, hint, isWide = false) {
  const id = (control.id = `field-${++fields}`);
  const cause = h("small", { id: `${id}-cause`, class: "cause", hidden: true });
  control.setAttribute("aria-describedby", `${id}-cause${hint ? ` ${id}-hint` : ""}`);
  control.label = label;
  control.refuse = (text) => {
    control.ariaInvalid = text ? "true" : null;
    cause.hidden = !text;
    update(cause, text);
  };
  return h(
    "div",
    { class: isWide ? "field wide" : "field" },
    h("label", { for: id }, label),
    control,
    control.chosen,
    cause,
    hint && h("small", { id: `${id}-hint` }, hint),
  );
}

export const grid = (...content) => h("div", { class: "fields" }, content);
export const input = (attributes = {}) => h("input", { autocomplete: "off", ...attributes });
export const select = (options, attributes = {}) => h("select", attributes, options.map((each) => h("option", {}, each)));

export function form(submit, ...content) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h("form", { onsubmit }, content);
}

// What is typed into it outlives a reload of this tab.
export function kept(name, control) {
  const property = control.type === "checkbox" ? "checked" : "value";
  const stored = JSON.parse(sessionStorage.getItem(DRAFT + name));
  const isOffered = !control.options || [...control.options].some(({ value }) => value === stored);
  if (stored !== null && isOffered) control[property] = stored;
  control.addEventListener("input", () => {
    // A long script may not fit.
    try {
      sessionStorage.setItem(DRAFT + name, JSON.stringify(control[property]));
    } catch {}
  });
  return control;
}

export function forgetDrafts() {
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(DRAFT)) sessionStorage.removeItem(key);
}

// What is wrong with one control, as the form itself has found.
export class Mistake extends Error {
  constructor(control, cause) {
    super(cause);
    this.control = control;
  }
}

// It holds the files itself, since a browser reports no change when the same file is chosen again.
export function filePicker({ limit, onChosen = () => {}, ...attributes }) {
  const control = input({ type: "file", class: "long", ...attributes });
  const keep = (files) => {
    control.picked = files;
    const remove = h("button", { type: "button", class: "quiet", onclick: () => (keep([]), control.focus()) }, "Remove");
    control.chosen.replaceChildren(...(files.length ? [files.map(({ name }) => name).join(", "), " ", remove] : []));
    control.refuse(null);
    onChosen(files);
  };
  control.picked = [];
  control.chosen = h("div", { class: "chosen" });
  control.onchange = () => {
    const files = [...control.files];
    control.value = "";
    if (files.length) keep(files);
  };
  // A browser refuses to read a file that has changed since it was chosen.
  control.checkedFiles = async () => {
    for (const file of control.picked) {
      const isReadable = await file.slice(0, 1).arrayBuffer().catch(() => null);
      if (!isReadable) throw new Mistake(control, `${file.name} has changed or moved since it was chosen. Choose it again`);
      if (!file.size) throw new Mistake(control, `${file.name} is empty. Save it, and choose it again`);
      if (file.size > limit) throw new Mistake(control, `${file.name} has ${bytes(file.size)}, and the limit is ${bytes(limit)}`);
    }
    return control.picked;
  };
  return control;
}
