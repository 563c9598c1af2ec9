"""How jobs and lists look in a terminal. Users' text is never read as markup."""

import importlib
import io
import json
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunefleet.core.signatures import Argument
from tunefleet.protocol.views import JobView, TaskView

PLAIN_LINE_EVERY_S = 2.0
_PIPE_WIDTH = 200
_NUMERIC = {
    "trials",
    "failed",
    "default",
    "best",
    "speed-up",
    "speed-up vs default",
    "GFLOP/s",
    "tasks",
    "busy",
    "backlog",
    "calls",
    "time",
    "share",
    "of limit",
    "first",
    "second",
    "change",
    "spread",
    "results differ by",
}
_TYPE_NAMES = {"model": "float32", "bf16": "bfloat16", "int8": "int8"}
_IN_PRECISION = {
    "model": "",
    "bf16": " in bfloat16",
    "int8": " in int8",
    "auto": " in mixed precision",
}
_BAR_WIDTH = 24
_LINES_BESIDE_THE_TABLE = 6


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _PIPE_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def print_json(value: BaseModel | Sequence[BaseModel]) -> None:
    """A list has the form of the API's."""
    if isinstance(value, BaseModel):
        print(json.dumps(value.model_dump(mode="json"), indent=2))
    else:
        items = [item.model_dump(mode="json") for item in value]
        print(json.dumps({"items": items, "next": None}, indent=2))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        grid.add_column(header, justify="right" if header in _NUMERIC else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    return grid


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    units = (("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9))
    unit, size = next((pair for pair in units if seconds >= 0.9995 * pair[1]), units[-1])
    return f"{seconds / size:.3g} {unit}" if seconds < 100 else f"{seconds:.0f} s"


def moment(at: datetime | None) -> str:
    return "-" if at is None else f"{at.astimezone():%F %R}"


def speed_up(task: TaskView) -> str:
    if not task.default_latency_s or not task.best_latency_s:
        return "-"
    return times(task.default_latency_s / task.best_latency_s)


def speed_up_of(job: JobView) -> str:
    """With its baseline. A model's kernels beat their defaults by far more than any runtime."""
    ratio, baseline = job.speed_up, "default"
    if job.model is not None:
        ratio, baseline = job.model.speed_up, "onnxruntime"
    return f"{times(ratio)} vs {baseline}" if ratio else "-"


def times(ratio: float | None) -> str:
    return "-" if not ratio else f"{ratio:.{(ratio < 100) + (ratio < 2)}f}x"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def tensor(argument: Argument) -> str:
    return f"{argument.dtype}[{','.join(map(str, argument.shape))}]"


def time_left(job: JobView) -> str:
    if (seconds := job.seconds_left) is None:
        return "time left unknown"
    if seconds < 1:
        return "finishing"
    size, unit = (1, "s") if seconds < 120 else (60, "min") if seconds < 7200 else (3600, "h")
    return f"{seconds / size:.0f} {unit} left"


def _elapsed_s(job: JobView) -> float:
    end = job.finished_at or datetime.now(UTC)
    return max(0, (end - (job.started_at or end)).total_seconds())


def headline(job: JobView) -> str:
    spent = counted(job.trials, "trial")
    if job.trial_budget and not job.finished:
        spent = f"{job.trials} of {counted(job.trial_budget, 'trial')}"
    line = f"Job {job.id} ({job.name}) {job.state}: {spent}"
    if job.started_at is not None:
        line += f" in {_elapsed_s(job):.0f} s"
    if job.trials_reused and job.trials and job.finished:
        line += f", on top of {job.trials_reused} earlier"
    if job.stop_reason == "reused":
        return f"{line}, answered by an earlier job (--no-reuse tunes again)"
    if job.stop_reason not in (None, "cancelled"):
        return f"{line} (stop reason: {job.stop_reason})"
    return f"{line}, waiting for {job.waiting_for}" if job.waiting_for else line


def show(job: JobView, as_json: bool = False) -> None:
    if as_json:
        print_json(job)
    else:
        console().print(describe_job(job))


def describe_job(job: JobView, most_rows: int | None = None) -> RenderableType:
    """With too many tasks for `most_rows`, it shows those that take the most time."""
    headers = (
        "task",
        "trials",
        "failed",
        "default",
        "best",
        "speed-up vs default",
        "GFLOP/s",
        "of limit",
        "source",
    )
    notes = [Text(f"warning: {warning}", style="yellow") for warning in job.warnings]
    tasks = [task for task in job.tasks if task.calls != 0]
    lines = [Text(line) for line in _implementation_lines(job)]
    if most_rows is not None and len(tasks) > most_rows:
        tasks.sort(key=lambda task: -task.weight * (task.best_latency_s or 0))
        lines.insert(0, Text(f"and {len(tasks) - most_rows} more tasks", style="dim"))
    grid = [table(headers, map(_task_row, tasks[:most_rows]))] if tasks else []
    pace = [] if job.finished else [_progress_bar(job)]
    return Group(Text(headline(job)), *map(Text, _model_lines(job)), *pace, *grid, *lines, *notes)


def _progress_bar(job: JobView) -> RenderableType:
    spent_s, left_s = _elapsed_s(job), job.seconds_left
    share = 0 if left_s is None else spent_s / (spent_s + left_s or 1)
    line = Table.grid(padding=(0, 1))
    line.add_row(bar(share), time_left(job))
    return line


def bar(share: float) -> RenderableType:
    return ProgressBar(1, share, _BAR_WIDTH, complete_style="cyan", finished_style="cyan")


def as_text(job: JobView) -> str:
    page = Console(file=(text := io.StringIO()), force_jupyter=False, width=_PIPE_WIDTH)
    page.print(describe_job(job))
    return text.getvalue().rstrip()


def _implementation_lines(job: JobView) -> Iterator[str]:
    for task in job.tasks:
        if task.chosen:
            yield f"{task.name} is the fastest implementation of its operator."
    if unused := sum(task.calls == 0 for task in job.tasks):
        yield f"The model does not call {unused} other implementations; --json lists them."


def _model_lines(job: JobView) -> Iterator[str]:
    if (model := job.model) and model.latency_s:
        rival = f"{duration(model.onnxruntime_latency_s)} ({times(model.speed_up)} as fast)"
        against = f", against onnxruntime's {rival}" if model.onnxruntime_latency_s else ""
        rounded = _IN_PRECISION[model.precision or "model"]
        yield (
            f"Model{rounded}: {duration(model.latency_s)} end to end{against}; "
            f"relative error {model.relative_error:.1e}"
        )
        if model.error is not None:
            counts = Counter(_TYPE_NAMES[layer.precision] for layer in model.layers or ())
            mix = ", ".join(f"{count} in {name}" for name, count in counts.most_common())
            yield (
                f"Layers: {mix or 'none to round'} (--json names them). The error is "
                f"{model.error:.2g} of the {job.spec['max_error']:g} allowed, on held-out samples."
            )
        yield from filter(None, [model.hint])


def _task_row(task: TaskView) -> Sequence[object]:
    best_s = task.best_latency_s
    return (
        task.name,
        task.trials,
        task.trials - task.outcomes["ok"],
        duration(task.default_latency_s),
        duration(best_s),
        speed_up(task),
        f"{task.flop_count / best_s / 1e9:.1f}" if best_s and task.flop_count else "-",
        f"{task.share_of_limit:.0%}" if task.share_of_limit else "-",
        task.source if best_s or task.calls else "-",
    )


class Progress:
    """A live table in a terminal or a notebook, and elsewhere a line now and then on stderr."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._shown: object = None
        self._shown_at = 0.0
        self._cell: Any = None

    def __enter__(self) -> Self:
        if self._console.is_jupyter:
            # Rich's own live display would need ipywidgets there.
            notebook = importlib.import_module("IPython.display")
            self._cell = notebook.display({"text/plain": ""}, raw=True, display_id=True)
        elif self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def end_with(self, job: JobView) -> None:
        if self._cell is not None:
            self.show(job)
        else:
            self._live.stop()
            self._console.print(describe_job(job))

    def show(self, job: JobView) -> None:
        if self._cell is not None:
            self._cell.update({"text/plain": as_text(job)}, raw=True)
            return
        if self._console.is_terminal:
            most_rows = max(1, self._console.height - _LINES_BESIDE_THE_TABLE - len(job.warnings))
            self._live.update(describe_job(job, most_rows), refresh=True)
            return
        news = job.trials, job.waiting_for
        if news != self._shown and time.monotonic() - self._shown_at >= PLAIN_LINE_EVERY_S:
            self._shown, self._shown_at = news, time.monotonic()
            task = job.tasks[0]
            best = f", best {duration(task.best_latency_s)} ({speed_up_of(job)})"
            if len(job.tasks) > 1:
                best = f", {speed_up_of(job)}"
            line = headline(job) + best * bool(job.speed_up and job.model is None)
            line += f", {time_left(job)}" * (job.seconds_left is not None)
            print(line, file=sys.stderr, flush=True)
