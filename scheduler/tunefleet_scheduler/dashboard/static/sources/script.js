import { h } from "../dom.js";
import { Mistake, field, filePicker, grid, input, kept } from "../forms.js";
import { uploadAll } from "./uploads.js";

// `seq=64,128 batch=1..8`.
function readDims(control) {
  const pairs = control.value.replace(/\s*(=|,|\.\.)\s*/g, "$1").split(/[\s;]+|,(?=[^\d,=]+\w*=)/).filter(Boolean);
  const dims = new Map();
  for (const pair of pairs) {
    const [name, sizes, ...rest] = pair.split("=");
    if (!name || !sizes || rest.length) throw new Mistake(control, `"${pair}" is not a name and its sizes`);
    if (dims.has(name)) throw new Mistake(control, `${name} is given twice. For both sizes, write ${name}=${dims.get(name)},${sizes}`);
    dims.set(name, sizes);
  }
  return Object.fromEntries(dims);
}

export function scriptSource(limits) {
  const text = kept("script", h("textarea", { rows: 14, required: true, spellcheck: "false", wrap: "off" }));
  const file = filePicker({ accept: ".py", limit: limits.job, onChosen: open });
  const samples = filePicker({ accept: ".npz", limit: limits.sample });
  const dims = kept("dims", input());
  let opened;

  async function open([chosen]) {
    if (!chosen) return;
    try {
      await file.checkedFiles();
      text.value = await chosen.text();
      opened = text.value;
      text.dispatchEvent(new Event("input"));
    } catch (error) {
      file.refuse(error.message);
    }
  }

  async function read() {
    // Text that was not edited here must still be what the file holds.
    if (text.value === opened) await file.checkedFiles();
    const workload = { tvmscript: text.value, filename: file.picked[0]?.name ?? "script.py", dims: readDims(dims) };
    return { workload: { ...workload, inputs: (await uploadAll(samples))[0]?.id } };
  }

  return {
    content: grid(
      field("TVMScript", text, "Each top-level function is tuned. It is run as Python, so your token needs the code scope.", true),
      field("Or open a file", file),
      field("Dimensions", dims, "Sizes for symbolic ones, as in seq=64,128 or seq=1..512"),
      field("Sample inputs", samples, "Optional: an .npz file with arrays named like the parameters"),
    ),
    read,
    controlFor: (name) => ({ tvmscript: text, dims, inputs: samples })[name.split(".")[0]],
  };
}
