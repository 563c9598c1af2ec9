"""Tunes one script with stock MetaSchedule.

python -m benchmarks.stock SCRIPT TARGET DIR stock|lean TRIALS
"""

import json
import sys
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir import meta_schedule

_BUILD_LIMIT_S = 90
"""On a slow machine the builder's import alone passes stock's 30 s, and every build fails."""


def main(script: str, target: str, folder: str, variant: str, trials: str) -> None:
    def build_without_intrinsics(module: Any, target: Any, _: Any) -> Any:
        """Stock's `default_build`, less the import that each new build process pays for."""
        import tvm

        strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        return tvm.driver.build(strip(module), target=target)

    builder = meta_schedule.builder.LocalBuilder(
        timeout_sec=_BUILD_LIMIT_S, f_build=build_without_intrinsics if variant == "lean" else None
    )
    function = tvm.script.from_source(Path(script).read_text())
    meta_schedule.tune_tir(
        function, tvm.target.Target(json.loads(target)), folder, int(trials), builder=builder
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
