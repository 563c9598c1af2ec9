"""A tuned model, with the calls of onnxruntime's `InferenceSession`."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tunefleet_runtime import gpu, native
from tunefleet_runtime.errors import InvalidArgument
from tunefleet_runtime.loading import Feed, LoadedModel, LoadedState, Port, Results

_ONNX_TYPES = {"float32": "float", "float64": "double"}
_MOST_THREADS = 1024


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A size that varies is None."""

    name: str
    shape: list[int | None]
    type: str
    """Such as `tensor(float)`."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class Session:
    """Any number of threads may run it at once, and on a CPU so may the child of a fork."""

    def __init__(self, folder: str | os.PathLike[str], threads: int | None = None) -> None:
        """By default it takes as many threads as it was tuned for, if it may use so many CPUs."""
        path, count = Path(folder).expanduser(), _thread_count(threads)
        self._loaded = (
            gpu.GpuModel(path) if (path / gpu.PORTS).exists() else LoadedModel(path, count)
        )
        self._input_types = {port.name: port.dtype.encode() for port in self._loaded.inputs}
        self._output_names = [port.name for port in self._loaded.outputs]
        self._sequences = {port.name for port in self._loaded.outputs if port.shape is None}

    @property
    def threads(self) -> int:
        return self._loaded.threads

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Arrays of the caller's own, and a list of them for a sequence. Options are ignored."""
        return self._run(output_names, input_feed, self._loaded.run, self._output_names)

    def new_state(self) -> "State":
        """For a decoder: empty caches of keys and values, which stay in place between runs."""
        return State(self)

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._loaded.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._loaded.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**self._loaded.metadata)

    def get_providers(self) -> list[str]:
        return [self._loaded.provider]

    @property
    def _on_cpu(self) -> LoadedModel:
        if not isinstance(self._loaded, LoadedModel):
            raise InvalidArgument("the model is for a GPU, where it has no states and no profile")
        return self._loaded

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run: Callable[[Feed], Results],
        outputs: list[str],
    ) -> list[Any]:
        if isinstance(names, str | Mapping) or not isinstance(feed, Mapping):
            raise InvalidArgument(
                "give a list of the outputs' names or None, and then the inputs by name, as in "
                "run(None, {'input_ids': ids})"
            )
        names = list(names or outputs)
        if unknown := [name for name in names if name not in outputs]:
            known = ", ".join(map(repr, outputs))
            raise InvalidArgument(f"output {unknown[0]!r} is unknown; the model gives {known}")
        arrays = [(str(name), self._as_array(name, value)) for name, value in feed.items()]
        results: dict[str, Any] = {name: [] for name in self._sequences}
        for name, array in run(arrays):
            results[name] = [*results[name], array] if name in self._sequences else array
        return [results[name] for name in names]

    def _as_array(self, name: str, value: Any) -> native.Array:
        try:
            array = np.asarray(value, order="C")
            # Python's own numbers have no width, so they take the input's if they fit in it.
            if isinstance(value, list | tuple | int | float) and name in self._input_types:
                wanted = native.element_type(self._input_types[name])
                converted = array.astype(wanted)
                if array.dtype.kind in "biuf" and (
                    wanted.kind == "f" or (converted == array).all()
                ):
                    array = converted
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"input {name!r} is not an array of numbers: {error}") from None
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


class State:
    """One conversation with a decoder. A session may have many, each for one thread at a time."""

    def __init__(self, session: Session) -> None:
        self._session, self._loaded = session, LoadedState(session._on_cpu)
        self._output_names = [port.name for port in self.get_outputs()]

    @property
    def length(self) -> int:
        """The number of tokens that the caches hold."""
        return int(self._loaded.calls.length(self._loaded.opened))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """As the session's, without the caches among the inputs or the outputs."""
        return self._session._run(output_names, input_feed, self._loaded.run, self._output_names)

    def rewind(self, length: int = 0) -> None:
        """Forgets all but the first tokens."""
        if not 0 <= operator.index(length) <= self.length:
            raise InvalidArgument(
                f"the state holds {self.length} tokens, so it cannot keep {length}"
            )
        self._loaded.calls.rewind(self._loaded.opened, length)

    def get_inputs(self) -> list[NodeArg]:
        return self._without_caches(False, self._session.get_inputs())

    def get_outputs(self) -> list[NodeArg]:
        return self._without_caches(True, self._session.get_outputs())

    def _without_caches(self, are_outputs: bool, ports: list[NodeArg]) -> list[NodeArg]:
        return [x for n, x in enumerate(ports) if not self._loaded.calls.is_cache(are_outputs, n)]


def _thread_count(threads: Any) -> int:
    count = (
        0 if threads is None else operator.index(threads) if hasattr(threads, "__index__") else -1
    )
    if not 0 <= count <= _MOST_THREADS:
        raise InvalidArgument(f"threads is {threads!r}; give a number from 1 to {_MOST_THREADS}")
    return count


def _node_arg(port: Port) -> NodeArg:
    kind = f"tensor({_ONNX_TYPES.get(port.dtype, port.dtype)})"
    if port.shape is None:
        return NodeArg(port.name, [], f"seq({kind})")
    return NodeArg(port.name, [*port.shape], kind)
