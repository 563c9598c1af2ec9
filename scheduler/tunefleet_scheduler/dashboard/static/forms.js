import { h } from "./dom.js";

let fields = 0;

export function field(label, control, hint, isWide = false) {
  control.id = `field-${++fields}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h(
    "div",
    { class: isWide ? "field wide" : "field" },
    h("label", { for: control.id }, label),
    control,
    hint && h("small", { id: `${control.id}-hint` }, hint),
  );
}

export const input = (attributes = {}) => h("input", { autocomplete: "off", ...attributes });
export const select = (options, attributes = {}) => h("select", attributes, options.map((each) => h("option", {}, each)));

export function form(submit, ...content) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h("form", { onsubmit }, content);
}
