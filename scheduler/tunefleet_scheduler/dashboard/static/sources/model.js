import { get } from "../api.js";
import { h, muted } from "../dom.js";
import { Mistake, field, filePicker, grid, input, kept, select } from "../forms.js";
import { blaming, uploadAll } from "./uploads.js";

const SIZE = /^\d+(\.\.\d+)?$/;
const sizeIn = (control) => control.value.trim().replace(/\s*(\.\.|x)\s*/g, "$1");
const shown = ({ name, dtype, shape }) => `${name} is ${dtype} [${shape?.map((size) => (size === "" ? "?" : size)).join(", ") ?? "any shape"}]`;

// One control for each size that the file leaves open. Inputs that name a size alike share its control.
function openSizes(inputs) {
  const controls = new Map();
  const controlOf = (label) => {
    if (!controls.has(label)) controls.set(label, kept(`size.${label}`, input({ required: true })));
    return controls.get(label);
  };
  const named = new Set(inputs.flatMap(({ shape }) => shape ?? []));
  const axesOf = ({ name, shape }) =>
    shape?.map((size, axis) => {
      if (typeof size === "number") return size;
      // Such as `past + new`, which the server works out.
      if (size.includes("+") && size.split("+").every((part) => named.has(part.trim()))) return null;
      const isOwn = !size || shape.filter((other) => other === size).length > 1;
      return Object.assign(controlOf(isOwn ? `${name}, axis ${axis}` : size), { dim: isOwn ? null : size });
    }) ?? Object.assign(controlOf(`The shape of ${name}`), { isShape: true });
  return { controls, byInput: new Map(inputs.map((each) => [each.name, axesOf(each)])) };
}

function readSizes({ controls, byInput }) {
  const [dims, shapes] = [[], []];
  for (const control of controls.values()) {
    if (!control.isShape && !SIZE.test(sizeIn(control))) throw new Mistake(control, "Write one size or one range");
    if (control.dim) dims.push([control.dim, sizeIn(control)]);
  }
  for (const [name, axes] of byInput) {
    if (axes.isShape) shapes.push([name, sizeIn(axes)]);
    else if (axes.some((axis) => axis?.dim === null)) shapes.push([name, axes.map((axis) => (axis?.id ? sizeIn(axis) : axis))]);
  }
  return { dims: Object.fromEntries(dims), shapes: Object.fromEntries(shapes) };
}

export function modelSource(limits) {
  const file = filePicker({ accept: ".onnx", limit: limits.upload, onChosen: () => (reading = readModel()).catch(show) });
  const weights = filePicker({ multiple: true, limit: limits.upload });
  const samples = filePicker({ accept: ".npz", multiple: true, limit: limits.sample });
  const precision = kept("precision", select(["model", "bf16", "int8", "auto"], { onchange: showLimit }));
  const maxError = kept("max_error", input({ type: "number", min: 0, max: 1, step: "any", value: 0.01 }));
  const limitField = field("Largest error", maxError, "Of each output, over its own norm");
  const details = h("div", { role: "status" });
  const show = (error) => file.refuse(error.message);
  let reading, sizes;

  function showLimit() {
    limitField.hidden = maxError.disabled = precision.value !== "auto";
  }

  async function readModel() {
    const [chosen] = file.picked;
    details.replaceChildren(chosen ? muted("Sending it, to read its inputs…") : "");
    if (!chosen) return null;
    try {
      const [{ id }] = await uploadAll(file);
      const outline = await get(`uploads/${id}/model`).catch(blaming(file));
      if (file.picked[0] === chosen) lay(outline);
      return { id, locations: outline.external_files };
    } catch (error) {
      if (file.picked[0] === chosen) details.replaceChildren();
      throw error;
    }
  }

  function lay({ inputs, external_files: locations }) {
    sizes = openSizes(inputs);
    const hint = (control) => (control.isShape ? "Its sizes, as in 1x128 or 1x1..512" : "A size, or a range such as 1..512");
    details.replaceChildren(
      muted(`${inputs.slice(0, 8).map(shown).join("; ")}${inputs.length > 8 ? `; and ${inputs.length - 8} more` : ""}.`),
      grid(
        [...sizes.controls].map(([label, control]) => field(label, control, hint(control))),
        locations.length > 0 && field("Its weights", weights, `They are beside it: ${locations.slice(0, 4).join(", ")}`),
      ),
    );
  }

  async function externalData(locations) {
    const nameOf = (location) => location.split(/[/\\]/).at(-1);
    const lacking = locations.find((location) => !weights.picked.some(({ name }) => name === nameOf(location)));
    if (lacking) throw new Mistake(weights, `Choose ${lacking} too`);
    const uploads = locations.length ? await uploadAll(weights) : [];
    return Object.fromEntries(locations.map((each) => [each, uploads.find(({ name }) => name === nameOf(each)).id]));
  }

  async function read() {
    if (!(await file.checkedFiles()).length) throw new Mistake(file, "Choose a model");
    // The server may have been away when it was chosen.
    const { id, locations } = await (reading = reading.catch(readModel));
    const workload = { onnx: id, filename: file.picked[0].name, ...readSizes(sizes), external_data: await externalData(locations) };
    workload.inputs = (await uploadAll(samples)).map((each) => each.id);
    return { workload, precision: precision.value, max_error: maxError.disabled ? undefined : maxError.value };
  }

  function controlFor(name) {
    const [, kind, key] = name.match(/^([^.[]*)\.?(.*?)(\[\d+\])?$/);
    if (kind === "shapes") return [sizes?.byInput.get(key)].flat().find((axis) => axis?.id);
    return kind === "dims" ? sizes?.controls.get(key) : { onnx: file, inputs: samples, precision, max_error: maxError }[kind];
  }

  showLimit();
  const precisions = "What matmuls and convolutions multiply in. int8 needs a sample, and auto two";
  return {
    content: [
      grid(field("ONNX file", file, null, true)),
      details,
      grid(
        field("Sample inputs", samples, "Optional: .npz files with arrays named like the inputs"),
        field("Precision", precision, precisions),
        limitField,
      ),
    ],
    read,
    controlFor,
  };
}
