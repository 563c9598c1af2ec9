// A source gives its fields as `content`, its workload from `read`, and the control behind a field of that.
import { h, muted } from "../dom.js";
import { field, grid, input, kept, select } from "../forms.js";

function controlFor(parameter, example) {
  if (parameter.kind === "flag") return input({ type: "checkbox" });
  if (parameter.kind === "layout") return select(["NHWC", "NCHW"]);
  const suggested = new URLSearchParams(example.split(":")[1].replaceAll(",", "&")).get(parameter.name);
  return input({ required: true, value: suggested ?? parameter.default });
}

export function operatorSource(operators) {
  const choice = kept("operator", select(operators.map(({ name }) => name), { onchange: lay }));
  const rest = h("div");
  let controls, type;

  function lay() {
    const { name: operator, parameters, example, dtypes, description } = operators[choice.selectedIndex];
    controls = new Map(parameters.map((each) => [each.name, kept(`${operator}.${each.name}`, controlFor(each, example))]));
    type = kept(`${operator}.dtype`, select(dtypes));
    const fields = parameters.map(({ name, description: hint }) => field(name, controls.get(name), hint));
    rest.replaceChildren(muted(`${description}. A size may be a range, such as 1..512.`), grid(fields, field("Type", type)));
  }

  lay();
  const valueOf = (control) => (control.type === "checkbox" ? control.checked : control.value.trim());
  const params = () => Object.fromEntries([...controls].map(([name, control]) => [name, valueOf(control)]));
  return {
    content: [grid(field("Operator", choice)), rest],
    read: () => ({ workload: { op: choice.value, params: params(), dtype: type.value } }),
    controlFor: (name) => (name === "dtype" ? type : controls.get(name.replace(/^(params|dims)\./, ""))),
  };
}
