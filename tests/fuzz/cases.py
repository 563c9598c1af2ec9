"""Draws the graph of a seed, takes it through tunefleet, and compares it with onnxruntime."""

import io
import itertools
import random
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.reference
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from tests.fuzz.graphs import FEEDS, SPECIAL_FEEDS, Graph
from tests.fuzz.recipes import RECIPES
from tests.support import onnx_models
from tunefleet.errors import BadInput

_OPSETS = (7, 8, 9, 10, 11, 12, 13, 13, 14, 15, 16, 17, 17, 18, 18, 19, 20, 21, 22, 23, 24, 26)
_COMMON = ("Add", "Clip", "Conv", "MatMul", "Max", "Mul", "Relu", "Softmax", "Sub", "Transpose")
_REJECTED = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)
_MOST_DRAWS = 2000
_SCHEDULED_SHARE = 0.25


@dataclass(frozen=True)
class Outcome:
    verdict: str
    """right, refused (when submitted, with a clear cause) or wrong."""
    detail: str = ""


def draw(operator, seed):
    """A graph that has the operator, often with others before and after it."""
    rng = random.Random(f"{operator} {seed}")
    for _ in range(_MOST_DRAWS):
        before, after = (
            [rng.choice(rng.choice((_COMMON, sorted(RECIPES)))) for _ in range(rng.choice(counts))]
            for counts in ((0, 0, 1), (0, 0, 1, 2))
        )
        graph, names = Graph(rng, rng.choice(_OPSETS)), [*before, operator, *after]
        if all(
            not onnx.defs.has(name, max(_OPSETS)) or onnx.defs.has(name, graph.opset)
            for name in names
        ):
            try:
                for name in names:
                    RECIPES[name](graph, name)
            except _REJECTED:
                continue
            return graph
    raise AssertionError(f"onnxruntime rejects every graph of the recipe for {operator}")


def judge(graph):
    """With some of each kernel's implementations, and perhaps the search's first schedules."""
    if isinstance(parsed := parse(graph), Outcome):
        return parsed
    choices = [graph.rng.randrange(len(site.implementations)) for site in parsed.model.plan.sites]
    guesses = onnx_models.first_guesses(parsed) if graph.chance(_SCHEDULED_SHARE) else {}
    library, remark = _build(parsed, choices, guesses)
    run = onnx_models.runner_for(library)
    if wrong := compare(graph, lambda kind: run(*graph.feeds[kind].values())):
        return wrong
    if mismatch := onnx_models.checked(parsed, library).mismatch:
        return Outcome("wrong", f"the job's check would fail it: {mismatch}")
    return Outcome("right", remark)


def parse(graph, for_cpu=True):
    """An outcome if it is refused."""
    np.savez(sample := io.BytesIO(), **graph.feeds[FEEDS[0]])
    try:
        return onnx_models.parse(graph.model(), sample.getvalue(), for_cpu=for_cpu)
    except BadInput as error:
        is_clear = " node " in str(error) or "onnxruntime cannot run it" in str(error)
        return Outcome("refused" if is_clear else "wrong", str(error))


def feeds_of(graph):
    left_out = SPECIAL_FEEDS if graph.is_finite_only else ()
    return {kind: feed for kind, feed in graph.feeds.items() if kind not in left_out}


def compare(graph, results_for):
    """An outcome if our results for some kind of feed are wrong."""
    model = graph.model()
    session = onnx_models.unoptimised(model)
    is_half = any(x.dtype == "float16" for x in graph.feeds[FEEDS[0]].values()) or any(
        x.dtype == "float16" for x in graph.results
    )
    for kind, feed in feeds_of(graph).items():
        second = _reference(model, feed) if kind in SPECIAL_FEEDS else itertools.repeat(None)
        for result, *arrays in zip(
            graph.results, results_for(kind), session.run(None, feed), second, strict=False
        ):
            if difference := _difference(*arrays, tolerance=2e-2 if is_half else 2e-4):
                return Outcome("wrong", f"{result.name} on the {kind} inputs: {difference}")
    return None


def _build(parsed, choices, guesses):
    """Like a job, it does without first guesses that TVM cannot compile."""
    try:
        return onnx_models.build(parsed, choices, guesses), ""
    except Exception as error:
        return onnx_models.build(parsed, choices), f"but not with the first guesses: {error}"


def _reference(model, feed):
    """onnxruntime drops some NaNs that ONNX's own evaluator keeps. Either answer will do."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return onnx.reference.ReferenceEvaluator(model).run(None, feed)
    except Exception:
        return itertools.repeat(None)


def _difference(ours, theirs, second, tolerance):
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{ours.dtype}{list(ours.shape)}, and not {theirs.dtype}{list(theirs.shape)}"
    agrees = _agrees(ours, theirs, tolerance)
    if np.shape(second) == ours.shape and second is not None:
        agrees |= _agrees(ours, np.asarray(second), tolerance)
    if agrees.all():
        return None
    return f"{(~agrees).sum()} of {ours.size}: {ours[~agrees][:4]}, and not {theirs[~agrees][:4]}"


def _agrees(ours, theirs, tolerance):
    if ours.dtype.kind != "f":
        return np.asarray(ours == theirs)
    ours, theirs = ours.astype("float64"), theirs.astype("float64")
    sizes = np.abs(theirs[np.isfinite(theirs)])
    typical = max(np.median(sizes), 0.1) if sizes.size else 1
    return np.asarray(np.isclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True))
