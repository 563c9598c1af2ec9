"""onnxruntime's sessions, for a model whose weights are in a folder."""

from pathlib import Path

import onnxruntime

from tunefleet.errors import BadInput

_FATAL_ONLY = 4


def options_for(folder: Path, threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    return options


def unoptimised(model: bytes, folder: Path, packs: bool = True) -> onnxruntime.InferenceSession:
    """Packing copies every matrix, and decides how some of onnxruntime's own operators sum."""
    options = options_for(folder, 1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", str(int(not packs)))
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def cannot_run(error: Exception, label: str) -> BadInput:
    return BadInput(
        f"{label}: onnxruntime cannot run it, so no result could be checked: "
        f"{str(error).strip()[:600]}\nCheck the shapes, or give sample inputs that suit it"
    )
