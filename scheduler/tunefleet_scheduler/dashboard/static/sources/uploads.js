import { post } from "../api.js";
import { Mistake } from "../forms.js";

// Each chosen file's name and id.
export async function uploadAll(picker) {
  const uploads = [];
  for (const file of await picker.checkedFiles()) {
    file.uploadId ??= (await post("uploads", file).catch(blaming(picker))).id;
    uploads.push({ name: file.name, id: file.uploadId });
  }
  return uploads;
}

// Turns the server's refusal of a file into a mistake in its control.
export const blaming = (control) => (error) => {
  if (error.status === 413 || error.status === 422) throw new Mistake(control, error.causes[0]?.cause ?? error.message);
  throw error;
};
