"""Builds a model's files from its program, its weights and its compiled kernels."""

import os
from concurrent.futures import ThreadPoolExecutor

from tunefleet.core import model_files
from tunefleet.models import gpu_forms, session_forms, stock_forms
from tunefleet.models.packed_weights import Packer
from tunefleet.models.resolution import resolve
from tunefleet.models.weights import WeightsFile
from tunefleet.protocol.steps import Extents, ModelBuild


def build_model(request: ModelBuild) -> dict[str, Extents]:
    """By name, the files that it wrote beside the model's weights."""
    # Packing runs here, and TVM's threads would take cores that this worker was not given.
    os.environ.update(TVM_NUM_THREADS="1", TVM_BIND_THREADS="0")
    resolved, folder = resolve(request.choice), request.choice.weights.parent
    obstacle = resolved.program.obstacle if resolved else None
    if request.cuda is not None:
        return gpu_forms.write_files(request, resolved)

    compiled, files = request.compiled, dict[str, Extents]()
    objects = {folder / f"{kernel.symbol}.o": kernel.code for kernel in compiled.values()}
    for path, code in objects.items():
        path.write_bytes(code)
    with ThreadPoolExecutor(1) as beside:
        with WeightsFile(folder / model_files.SESSION_WEIGHTS) as weights:
            packer, stock = Packer(compiled.values(), weights, folder), None
            program = resolved and session_forms.with_weights_placed(
                resolved, compiled, packer, weights
            )
            if not obstacle and (request.for_stock or not resolved):
                module = stock_forms.module_for(request.choice, resolved)
                module = stock_forms.calling_compiled(module, compiled, packer)
                stock = stock_forms.link_library(module, [*objects], request, beside)
        if program:
            session_forms.link_library(program, weights, [*objects], request)
            files = {
                model_files.SESSION_LIBRARY: [],
                model_files.LANDMARKS: [],
                model_files.LISTING: [],
            }
            files[model_files.SESSION_WEIGHTS] = weights.extents
    return files | ({model_files.STOCK_LIBRARY: stock.result()} if stock else {})
