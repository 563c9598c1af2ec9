"""Takes each of ONNX's node tests through tunefleet. No more may differ, and few be refused."""

import argparse
import collections
import io
import os
import re
import sys
import warnings

os.environ.update(TVM_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from tests.fuzz.cases import Outcome
from tests.fuzz.isolation import in_children
from tests.support import onnx_models
from tunefleet.core import dtypes
from tunefleet.errors import BadInput

_LEAST_SHARE = 0.95
_KNOWN_TO_DIFFER = {
    "test_attention_4d_causal_fp16_expanded": "2 of 192 values are the next float16",
    "test_dft_inverse": "it expects 2e-7 where the true value is 0, and onnxruntime fails it too",
    "test_dft_inverse_opset19": "likewise",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.nodes", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="for the tests' names")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if re.search(options.pattern, case.name)]
    counts = collections.Counter()
    for case, outcome in zip(cases, in_children(_judge, zip(cases)), strict=True):
        counts[outcome.verdict] += 1
        if outcome.verdict in ("wrong", "refused", "known to differ"):
            print(f"{outcome.verdict}: {case.name}: {outcome.detail[:300]}", flush=True)
    share = counts["right"] / max(
        sum(counts[each] for each in ("right", "refused", "wrong", "known to differ")), 1
    )
    print(*(f"{count} {verdict}" for verdict, count in counts.most_common()), sep=", ")
    print(f"{share:.1%} of those that onnxruntime passes on numeric tensors are right")
    return 1 if counts["wrong"] or share < _LEAST_SHARE else 0


def _judge(case):
    (given, expected), names = case.data_sets[0], [value.name for value in case.model.graph.input]
    given, expected = ([*map(_array, values)] for values in (given, expected))
    feed, sample = dict(zip(names, given, strict=True)), io.BytesIO()
    is_numeric = all(_is_numeric(x) for x in (*given, *expected))
    counts = is_numeric and _passes_in_onnxruntime(case, feed, expected)
    np.savez(sample, **{name: x for name, x in feed.items() if _is_numeric(x)})
    shapes = {name: list(x.shape) for name, x in feed.items() if _is_numeric(x) and x.ndim}
    try:
        parsed = onnx_models.parse(case.model, sample.getvalue(), shapes=shapes)
    except (BadInput, ValueError) as error:
        if not isinstance(error, BadInput) and "validation error" not in str(error):
            raise
        return Outcome("refused" if counts else "refused, and not counted", str(error))
    ours = onnx_models.runner_for(onnx_models.build(parsed))(*given)
    if not (difference := _difference(case, ours, expected)):
        return Outcome("right" if counts else "right, but not counted")
    if case.name in _KNOWN_TO_DIFFER:
        return Outcome("known to differ", _KNOWN_TO_DIFFER[case.name])
    is_theirs = not _difference(case, ours, onnx_models.unoptimised(case.model).run(None, feed))
    return (
        Outcome("as in onnxruntime, which fails it")
        if is_theirs and not counts
        else Outcome("wrong", difference)
    )


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def _is_numeric(value):
    return isinstance(value, np.ndarray) and str(value.dtype) in dtypes.SUPPORTED


def _passes_in_onnxruntime(case, feed, expected):
    try:
        return not _difference(case, onnx_models.unoptimised(case.model).run(None, feed), expected)
    except Exception:
        return False


def _difference(case, results, expected):
    try:
        for ours, exact in zip(*map(onnx_models.arrays_of, (results, expected)), strict=True):
            assert (ours.shape, ours.dtype) == (exact.shape, exact.dtype), (ours.shape, ours.dtype)
            np.testing.assert_allclose(
                ours.astype("float64"), exact.astype("float64"), case.rtol, case.atol
            )
    except (AssertionError, ValueError) as error:
        return " ".join(str(error).split())
    return ""


if __name__ == "__main__":
    sys.exit(main())
