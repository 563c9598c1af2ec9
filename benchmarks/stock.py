"""Tunes one script with stock MetaSchedule: python -m benchmarks.stock SCRIPT TARGET DIR [lean]"""

import json
import sys
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir import meta_schedule

TRIALS = 256


def main(script: str, target: str, folder: str, variant: str = "default") -> None:
    def build_without_intrinsics(module: Any, target: Any, _: Any) -> Any:
        """Stock's `default_build`, less the import that each new build process pays for."""
        import tvm

        strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        return tvm.driver.build(strip(module), target=target)

    options = {}
    if variant == "lean":
        options["builder"] = meta_schedule.builder.LocalBuilder(f_build=build_without_intrinsics)
    function = tvm.script.from_source(Path(script).read_text())
    meta_schedule.tune_tir(
        function, tvm.target.Target(json.loads(target)), folder, TRIALS, **options
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
