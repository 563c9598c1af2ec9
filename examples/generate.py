"""Continues a prompt with a tuned language model, always taking the likeliest token.

python examples/generate.py tuned 64 1780 314 253 3575 282 4649 47

It prints the 64 new tokens' ids. Use the model's own tokenizer to get between those and text.
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tunefleet_runtime import Session


def generate(session: Session, prompt: Sequence[int]) -> Iterator[int]:
    state, new = session.new_state(), list(prompt)
    wanted = [port.name for port in state.get_inputs()]
    while True:
        total = state.length + len(new)
        inputs = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, total), "int64"),
            "position_ids": np.arange(state.length, total)[None],
        }
        (logits,) = state.run(["logits"], {name: inputs[name] for name in wanted})
        new = [int(logits[0, -1].argmax())]
        yield new[0]


if __name__ == "__main__":
    folder, count, *ids = sys.argv[1:]
    print(*islice(generate(Session(folder), [*map(int, ids)]), int(count)))
