"""Which of a model's kernels a build must compile, and from what."""

import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from sqlalchemy.orm import Session

from tunefleet.core.keys import content_key
from tunefleet.core.model_plan import CompiledKernel, Recipe
from tunefleet.core.model_program import Function, Program
from tunefleet.core.ranged_functions import RangedFunction
from tunefleet.host.versions import source_digest
from tunefleet.protocol import steps
from tunefleet.search.messages import OWN_SPACES, SearchRequest
from tunefleet_db.model_folders import Lowered
from tunefleet_db.queries import blobs, job_models
from tunefleet_db.queries.search_requests import search_request
from tunefleet_db.tables import Link, Model, Trial


@dataclass(frozen=True)
class Kernel:
    name: str
    tasks: tuple[str, ...]
    """Those whose schedules it follows."""
    key: tuple[int, str]
    request: steps.BuildRequest | steps.RangedBuild
    search: SearchRequest | None = None
    """For one whose schedule has yet to be guessed."""


def kernels_of(
    session: Session, model: Model, recipe: Recipe, lowered: Lowered, terms: steps.BuildRequest
) -> tuple[list[Kernel], dict[str, CompiledKernel]]:
    """Those to compile, the heaviest first, and those that an earlier build has compiled."""
    scheduled = _scheduled(session, recipe)
    program, links = Program.read(lowered.module_json), model.links
    kernels = [
        _fixed(name, links[name], trial, terms)
        for name, trial in scheduled.items()
        if (trial is None or trial.trace[0]) and (program is None or name in program.functions)
    ]
    if program is not None:
        kernels += _ranged(program.functions, model, scheduled)
        kernels += _written(program.functions, model, recipe)
    stored = job_models.stored_kernels(session, [kernel.key for kernel in kernels])
    lacking = [
        replace(k, search=_first_search(session, links[k.name])) if k.name in recipe.guessed else k
        for k in sorted(kernels, key=lambda kernel: -len(kernel.request.module_json))
        if k.key not in stored
    ]
    return lacking, {k.name: stored[k.key] for k in kernels if k.key in stored}


def ranged_library_of(
    session: Session, model: Model, recipe: Recipe, terms: steps.BuildRequest
) -> steps.RangedLibraryBuild:
    stored = RangedFunction.model_validate_json(blobs.get(session, model.module_blob))
    kernel = _ranged_build(stored.function, model, _scheduled(session, recipe))
    references = (replace(terms, module_json=p.module_json, is_rivals=True) for p in stored.probes)
    return steps.RangedLibraryBuild(kernel, tuple(references), terms.linker, terms.cuda)


def _scheduled(session: Session, recipe: Recipe) -> dict[str, Trial | None]:
    trials = {name: session.get_one(Trial, number) for name, number in recipe.trials.items()}
    return trials | dict.fromkeys(recipe.guessed)


def _fixed(name: str, link: Link, trial: Trial | None, terms: steps.BuildRequest) -> Kernel:
    task, trace = link.task, trial.trace if trial else None
    # The stored workload, since the trace names its blocks.
    request = replace(
        terms,
        module_json=task.workload.module_json,
        constants=task.conditions.constants,
        trace=trace or terms.trace,
    )
    return Kernel(name, (name,), _key(link, trace), request)


def _ranged(
    functions: dict[str, Function], model: Model, scheduled: dict[str, Trial | None]
) -> Iterator[Kernel]:
    for name, function in functions.items():
        if next(iter(function.tasks), None) in scheduled:
            tasks = tuple(task for task in function.tasks if task in scheduled)
            request = _ranged_build(function, model, scheduled)
            facts = [function.model_dump_json(), [*map(asdict, request.tuned)]]
            yield Kernel(name, tasks, _key(model.links[tasks[0]], facts), request)


def _written(functions: dict[str, Function], model: Model, recipe: Recipe) -> Iterator[Kernel]:
    """They have no tasks, so any of the model's will do to keep them under."""
    hardware, link = model.job.device_class.hardware, next(iter(model.links.values()))
    for name, function in functions.items():
        if function.writer and name in recipe.calls and name not in recipe.shunned:
            request = steps.RangedBuild(
                function.module_json,
                hardware,
                function.ranges,
                (),
                function.constants,
                function.writer,
            )
            yield Kernel(name, (name,), _key(link, function.model_dump_json()), request)


def _ranged_build(
    function: Function, model: Model, scheduled: dict[str, Trial | None]
) -> steps.RangedBuild:
    tuned = tuple(
        steps.TunedSize(sizes, _decisions_of(scheduled[task]))
        for task, sizes in function.tasks.items()
        if task in scheduled
    )
    hardware = model.job.device_class.hardware
    return steps.RangedBuild(
        function.module_json, hardware, function.ranges, tuned, function.constants
    )


def _decisions_of(trial: Trial | None) -> dict[str, int] | None:
    return trial.decisions if trial and trial.space in OWN_SPACES else None


def _key(link: Link, facts: object) -> tuple[int, str]:
    return link.task.id, content_key([facts, platform.machine(), source_digest()])


def _first_search(session: Session, link: Link) -> SearchRequest:
    """The search may have begun, and its best guess must not be passed over as taken."""
    request = search_request(session, link, 1)
    return (
        request if request.observations else replace(request, pending=[], known_traces=frozenset())
    )
