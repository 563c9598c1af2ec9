import io

import numpy as np
import pytest
import tvm

from tests.support import kernels
from tests.support.kernels import elementwise, parse, script
from tests.support.program import EXAMPLES
from tunefleet.compiler import scripts, traces
from tunefleet.compiler.workloads import match_workload
from tunefleet.errors import BadInput
from tunefleet.protocol.steps import MatchRequest

SYMBOLIC = (EXAMPLES / "attention_scores.py").read_text()
EMBEDDING = {"op": "embedding", "params": {"n": 4, "vocab": 50, "dim": 8}}


def npz(**arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


def roles(function):
    return [argument.role for argument in function.signature.arguments]


def test_a_file_gives_every_function_and_every_member_of_its_modules():
    members = elementwise("C[i] = A[i]", name="copy") + elementwise("C[i] = -A[i]", name="negate")
    indented = "".join(f"    {line}\n" for line in members.splitlines())
    source = f"@I.ir_module\nclass Module:\n{indented}\n{elementwise('C[i] += A[i]', name='add')}"
    source += "alias = add\nif __name__ == '__main__':\n    raise SystemExit\n"

    functions = {function.name: function for function in parse(tvmscript=source)}

    assert functions.keys() == {"copy", "negate", "add"}
    assert roles(functions["copy"]) == ["input", "output"]
    assert roles(functions["add"]) == ["input", "inout"]


def test_a_reduction_with_an_init_only_writes_its_result():
    assert roles(parse(tvmscript=kernels.plain_matmul(4, 4, 4))[0]) == ["input", "input", "output"]


def test_each_value_of_a_dimension_gives_a_function():
    functions = parse(tvmscript=SYMBOLIC, dims={"seq": "1,128"})

    assert [f.signature.arguments[2].shape for f in functions] == [(12, 1, 1), (12, 128, 128)]


def test_an_integer_parameter_is_bound_like_a_dimension():
    source = script(
        "a: T.handle, n: T.int64",
        """
        A = T.match_buffer(a, (n * 2,), "float32")
        for i in range(n):
            A[i] = T.float32(1)
        """,
    )

    (function,) = parse(tvmscript=source, dims={"n": 5})

    assert [argument.shape for argument in function.signature.arguments] == [(10,)]


@pytest.mark.parametrize("form", ["tvmscript", "ir_json"])
def test_what_tvm_prints_or_saves_reads_back_as_the_same_workload(form):
    symbolic = scripts.read_script(SYMBOLIC, "x")[0][1]
    text = symbolic.script() if form == "tvmscript" else tvm.ir.save_json(symbolic)

    (function,) = parse(**{form: text}, dims={"seq": 8})

    assert function.name == "attention_scores"
    assert function.structural_hash == parse(tvmscript=SYMBOLIC, dims={"seq": 8})[0].structural_hash


def test_the_range_of_an_index_is_inferred():
    assert [a.index_limit for a in parse(**EMBEDDING)[0].signature.arguments] == [None, 50, None]


def test_an_equal_function_with_other_names_is_found_and_its_traces_are_translated():
    (stored,), (mine,) = (parse(tvmscript=kernels.plain_matmul(8, 8, 8, block=n)) for n in "PQ")
    (different,) = parse(tvmscript=kernels.plain_matmul(8, 8, 4))

    def write(schedule):
        block = schedule.get_sblock("Q")
        schedule.decompose_reduction(block, schedule.get_loops(block)[2])
        schedule.vectorize(
            schedule.get_loops(schedule.cache_read(schedule.get_sblock("Q_update"), 1, "global"))[
                -1
            ]
        )

    candidates = [different.module_json, stored.module_json]
    match = match_workload(
        MatchRequest(mine.module_json, candidates, [kernels.trace_of(mine, write)])
    )

    assert (match.position, mine.structural_hash) == (1, stored.structural_hash)
    assert "P_update" in traces.replay(kernels.module_of(stored), match.traces[0]).mod.script()


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"tvmscript": "x = 1\ndef f(:\n"}, r"test.py, line 2: .*\n +def f\(:"),
        ({"tvmscript": "\n\n" + elementwise("C[i] = Q[i]")}, r"line 8: Undefined variable: Q"),
        ({"tvmscript": "import nowhere"}, "line 1: ModuleNotFoundError.*nowhere"),
        ({"tvmscript": elementwise("C[i] = A[i]").replace("sblock", "block")}, "now T.sblock"),
        ({"tvmscript": "x = 1"}, "no TIR function.*T.prim_func"),
        ({"tvmscript": SYMBOLIC, "dims": {"seq": 0}}, "with seq=0 there is nothing to tune"),
        ({"tvmscript": SYMBOLIC}, "symbolic dimension 'seq'; give --dim seq=128"),
        (
            {"tvmscript": script("A: T.Buffer((4,)), x: T.float32", "A[0] = x")},
            "'x' is not a buffer",
        ),
        ({"tvmscript": script("A: T.Buffer((4,))", "T.evaluate(0)")}, "writes none"),
        ({"ir_json": '{"root_index": 9}'}, "not IR that TVM .* can load.*save_json"),
        ({"op": "matmul", "params": {"m": 99999, "n": 99999, "k": 1}}, "limit is 8 GiB"),
        ({**EMBEDDING, "constants": ["tabel"]}, "constants names 'tabel'.*did you mean 'table'"),
        ({**EMBEDDING, "constants": ["Y"]}, "it writes to 'Y'"),
        ({**EMBEDDING, "input_ranges": {"id": [0, 5]}}, "did you mean 'ids'"),
        ({**EMBEDDING, "input_ranges": {"ids": [0, 51]}}, "reaches 50.*keep it below 50"),
        ({**EMBEDDING, "samples": b"PK nonsense"}, "not a whole .npz"),
        ({**EMBEDDING, "samples": npz(ids=np.zeros(3, int))}, r"shape \(3,\); give .* \(4,\)"),
        ({**EMBEDDING, "samples": npz(ids=np.zeros(4))}, "holds float64; give int32"),
        ({**EMBEDDING, "samples": npz(ids=np.array([{}] * 4))}, "numeric arrays"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_workload_is_refused_with_its_cause(workload, message):
    with pytest.raises(BadInput, match=message):
        parse(**workload)
