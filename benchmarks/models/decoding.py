"""Greedy decoding on both sides, each with its cache in place."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tunefleet.core.tensors import Array
from tunefleet_runtime import Session

TOKENS = 64
_HEAD_SIZE = 64

Step = Callable[[dict[str, Array]], Array]


def greedy(step: Step, prompt: Array) -> Array:
    tokens, new = [], prompt
    for count in range(prompt.size, prompt.size + TOKENS):
        logits = step({"input_ids": new, "attention_mask": np.ones((1, count), "int64")})
        tokens.append(new := logits[:, -1:].argmax(-1))
    return np.array(tokens).reshape(-1)


def in_session(session: Session, prompt: Array) -> Callable[[], Array]:
    state = session.new_state()

    def run() -> Array:
        state.rewind()
        return greedy(lambda feed: state.run(None, feed)[0], prompt)

    return run


def in_onnxruntime(session: Any, prompt: Array) -> Callable[[], Array]:
    """As onnxruntime-genai does it: one buffer is both a cache's input and its output."""
    import onnxruntime

    binding, buffers = session.io_binding(), []
    binding.bind_output("logits")
    for port in (port for port in session.get_inputs() if port.name.startswith("past")):
        room = np.zeros((1, port.shape[1], prompt.size + TOKENS, _HEAD_SIZE), "float32")
        buffers.append(onnxruntime.OrtValue.ortvalue_from_numpy(room))
        binding.bind_ortvalue_input(port.name, buffers[-1])
        binding.bind_ortvalue_output(port.name.replace("past_key_values", "present"), buffers[-1])

    def step(feed: dict[str, Array]) -> Array:
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        return np.asarray(binding.get_outputs()[0].numpy())

    return lambda: greedy(step, prompt)
