"""What a session must know of a GPU's model: its ports, and what their sizes and values must be."""

import json

from tunefleet.core.model_program import RESHAPE, Action, Polynomial, Program, symbol_in

_AS_THEY_ARE = {"inputs", "outputs", "metadata", "sizes"}


def described(program: Program, architecture: str) -> str:
    """Indices are checked only where the model uses an input as they are."""
    parameters, facts = program.main.parameters, program.model_dump(include=_AS_THEY_ARE)
    for port, x in zip(facts["inputs"], parameters, strict=True):
        port["symbols"] = [*map(symbol_in, program.tensors[x].shape)]
    told = {number for port in facts["inputs"] for number in port["symbols"]}

    def is_told(size: Polynomial) -> bool:
        """Whether the inputs' shapes alone decide it."""
        numbers = [] if isinstance(size, int) else [n for term in size for n in term[1:]]
        return all(
            all(map(is_told, each.operands)) if (each := program.sizes[n]).operation else n in told
            for n in numbers
        )

    names = {x: port.name for x, port in zip(parameters, program.inputs, strict=True)}
    equal_sizes, index_limits = [], []
    for step in program.main.steps:
        if not isinstance(step, Action) or not all(map(is_told, step.sizes)):
            continue
        name = names.get(step.inputs[0]) if step.inputs else None
        if step.name == "require":
            equal_sizes.append([step.text, *step.sizes])
        elif name and step.name == RESHAPE:
            names[step.outputs[0]] = name
        elif name and step.name == "check_indices" and len(step.sizes) == 1:
            index_limits.append([name, *step.sizes])
    checks = {"equal_sizes": equal_sizes, "index_limits": index_limits}
    return json.dumps(facts | checks | {"architecture": architecture})
