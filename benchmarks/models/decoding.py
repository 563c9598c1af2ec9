"""A decoder on both sides, each with its cache in place."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tunefleet.core.tensors import Array
from tunefleet_runtime import Session

TOKENS = 64
_HEAD_SIZE = 64

Step = Callable[[Array, int], Array]
"""From some tokens, and how many of the earlier ones they follow, to their logits."""


def greedy(step: Step, prompt: Array) -> Callable[[], Array]:
    def run() -> Array:
        tokens, new = [], prompt
        for count in range(prompt.size, prompt.size + TOKENS):
            tokens.append(new := step(new, count - new.size)[:, -1:].argmax(-1))
        return np.array(tokens).reshape(-1)

    return run


def whole_prompt(step: Step, prompt: Array) -> Callable[[], Array]:
    return lambda: step(prompt, 0)[:, -1]


def one_step(step: Step, prompt: Array) -> Callable[[], Array]:
    step(prompt, 0)
    return lambda: step(prompt[:, :1], prompt.size)


PARTS = {"greedy": greedy, "prompt": whole_prompt, "step": one_step}
"""By the name under which a feed gives the prompt."""


def in_session(session: Session) -> Step:
    state = session.new_state()

    def step(tokens: Array, earlier: int) -> Array:
        state.rewind(earlier)
        return np.asarray(state.run(None, _feed(tokens, earlier))[0])

    return step


def in_onnxruntime(session: Any, longest: int) -> Step:
    """As onnxruntime-genai does it: one buffer is both a cache's input and its output."""
    import onnxruntime

    binding, buffers = session.io_binding(), []
    binding.bind_output("logits")
    for port in (port for port in session.get_inputs() if port.name.startswith("past")):
        room = np.zeros((1, port.shape[1], longest, _HEAD_SIZE), "float32")
        buffers.append(onnxruntime.OrtValue.ortvalue_from_numpy(room))
        binding.bind_ortvalue_input(port.name, buffers[-1])
        binding.bind_ortvalue_output(port.name.replace("past_key_values", "present"), buffers[-1])

    def step(tokens: Array, earlier: int) -> Array:
        for name, array in _feed(tokens, earlier).items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        return np.asarray(binding.get_outputs()[0].numpy())

    return step


def _feed(tokens: Array, earlier: int) -> dict[str, Array]:
    return {"input_ids": tokens, "attention_mask": np.ones((1, earlier + tokens.size), "int64")}
