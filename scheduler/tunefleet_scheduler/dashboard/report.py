"""`report.html`: one file, with the dashboard's plots and nothing fetched."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from html import escape
from string import Template
from typing import Any

import tunefleet
from tunefleet.core import dtypes
from tunefleet.core.hardware import Hardware
from tunefleet.core.profiles import Profile
from tunefleet.protocol.views import JobSummary, JobView, TaskProgress
from tunefleet_scheduler.dashboard import assets

_SCRIPTS = ("dom.js", "format.js", "charts.js", "job_sections.js", "report.js")
"""In the order in which they need each other."""
_MODULE_SYNTAX = re.compile(r"^import [^;]*;\n|^export ", re.MULTILINE)


def write_report(
    job: JobView,
    result: Mapping[str, Any],
    hardware: Hardware,
    summary: JobSummary,
    progress: Sequence[TaskProgress],
    profile: Profile | None = None,
) -> bytes:
    """`result` is what `result.json` holds."""
    data = {
        # The job's scripts may be long, and the page does not show them.
        "job": job.model_dump(mode="json", exclude={"spec"})
        | {"reported_at": datetime.now(UTC).isoformat()},
        "summary": summary.model_dump(mode="json"),
        "profile": profile and profile.model_dump(mode="json", exclude={"calls"}),
        "progress": {each.task: each.model_dump(mode="json") for each in progress},
    }
    script = "".join((assets.STATIC / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    facts = _facts(job, result, hardware).items()
    page = Template((assets.STATIC / "report.html").read_text(encoding="utf-8")).substitute(
        name=escape(job.name),
        facts="\n".join(f"<dt>{name}</dt><dd>{escape(value)}</dd>" for name, value in facts),
        code=escape(_loading_code(result, hardware)),
        style=(assets.STATIC / "style.css").read_text(encoding="utf-8"),
        # With no `<`, no text of a user's can end the element.
        data=json.dumps(data).replace("<", "\\u003c"),
        library=base64.b64encode(assets.compressed_chart_library()).decode(),
        script=_MODULE_SYNTAX.sub("", script),
    )
    return page.encode()


def _facts(job: JobView, result: Mapping[str, Any], hardware: Hardware) -> dict[str, str]:
    if hardware.gpu:
        size = f"{hardware.cores} multiprocessors"
    else:
        size = f"{hardware.cores} cores with {hardware.vector_bits}-bit vectors"
    return {
        "Device class": job.tasks[0].device_class,
        "Hardware": f"{hardware.model}, {size}, {hardware.l2_bytes >> 10:,} KiB of L2",
        "Target": json.dumps(hardware.target),
        "Versions": f"TVM {result['tvm_version']}, tunefleet {tunefleet.__version__}",
        "Plugins": ", ".join(plugin["name"] for plugin in result["plugins"]) or "none",
        "Job": f"{job.id}, submitted {job.created_at:%F %R} UTC",
    }


def _loading_code(result: Mapping[str, Any], hardware: Hardware) -> str:
    """For the model, or else the first kernel that was not beaten by a rival."""
    if (model := result["model"]) and model["session"]:
        return _session_code(model["inputs"])
    threads = f'os.environ["TVM_NUM_THREADS"] = "{hardware.cores}"  # as it was tuned'
    lines = ["import tvm"] if hardware.gpu else ["import os", threads, "import tvm"]
    lines += ["", f"device = tvm.{hardware.kind}()"]
    beaten = {task["name"] for task in result["tasks"] if task["chosen"] is False}
    if model and model["file"]:
        arguments = model["inputs"]
        lines.append('library = tvm.runtime.load_module("./model.so")')
        call = 'outputs = tvm.relax.VirtualMachine(library, device)["main"](*arguments)'
    else:
        kernel = min(result["kernels"], key=lambda each: each["name"] in beaten)
        arguments = kernel["arguments"]
        lines.append(f'library = tvm.runtime.load_module("./{kernel["file"]}")')
        call = 'library["main"](*arguments)'
    lines.append("arguments = [  # fill the inputs with .copyfrom(array)")
    for each in arguments:
        zeros = f'np.zeros({tuple(each["shape"])}, "{dtypes.storage(each["dtype"])}")'
        # `ascii` keeps a name to its one line.
        lines.append(f"    tvm.runtime.tensor({zeros}, device),  # {each['name']!a}")
    lines.insert(lines.index("import tvm"), "import numpy as np")
    return "\n".join([*lines, "]", call])


def _session_code(inputs: list[dict[str, Any]]) -> str:
    feed = [f'    {x["name"]!a}: np.zeros({tuple(x["shape"])}, "{x["dtype"]}"),' for x in inputs]
    lines = ["import numpy as np", "from tunefleet_runtime import Session", ""]
    return "\n".join(
        [*lines, 'session = Session(".")', "outputs = session.run(None, {", *feed, "})"]
    )
