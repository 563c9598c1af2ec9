"""Turns a dump into jobs that verify its records, unless they are here already."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tunefleet.core import isas
from tunefleet.core.limits import MAX_TASKS
from tunefleet.errors import BadInput, PluginFailed
from tunefleet.formats import dumps as dump_files
from tunefleet.formats.dumps import Dump, DumpedTask, Setting
from tunefleet.protocol import steps
from tunefleet.protocol.children import Fault
from tunefleet.protocol.plugin_files import PluginFile
from tunefleet.protocol.spec import JobSpec, LoadSpec, WorkloadSpec, parse_job
from tunefleet.protocol.views import Loaded
from tunefleet.service.children.handle import Child
from tunefleet_db.files import Files
from tunefleet_db.model_folders import scratch_folder
from tunefleet_db.queries import blobs, dumps, fleet, tasks
from tunefleet_db.tables import DeviceClass
from tunefleet_scheduler.api.context import Services
from tunefleet_scheduler.api.intake import submission
from tunefleet_scheduler.api.intake.contents import PARSE_LIMIT_S, Contents, Entry, upload_size
from tunefleet_scheduler.api.intake.devices import class_name_for, resolve_class
from tunefleet_scheduler.api.intake.matching import match_all
from tunefleet_scheduler.api.intake.request import JobRequest

_MEASURED_AGAIN = 16
"""Of a task's best traces, where its times mean nothing here."""
_TRIALS_A_JOB = 20_000


def load(context: Services, spec: LoadSpec, token_name: str) -> Loaded:
    upload_size(context, spec.dump, "'dump'", "dump")
    if spec.device:
        with context.database.read() as session:
            resolve_class(session, spec.device)
    with scratch_folder() as folder:
        Files(context.database).fetch(spec.dump, path := folder / "dump")
        with dump_files.opened(path, "the dump") as dump:
            dump.check()
            loader = _Loader(context, spec, token_name, dump)
            for group in _groups(dump):
                loader.load(group)
    return loader.loaded


def _groups(dump: Dump) -> Iterator[list[DumpedTask]]:
    """Each fits in one job."""
    group: list[DumpedTask] = []
    trials = 0
    for task in dump.tasks():
        is_full = len(group) == MAX_TASKS or trials > _TRIALS_A_JOB
        if group and (is_full or task.setting != group[0].setting):
            yield group
            group, trials = [], 0
        group.append(task)
        trials += len(task.trials)
    if group:
        yield group


class _Loader:
    def __init__(self, context: Services, spec: LoadSpec, token_name: str, dump: Dump) -> None:
        self._context, self._spec, self._token_name, self._dump = context, spec, token_name, dump
        self.loaded = Loaded(jobs=[], added=0, known=0, left_out=[])

    def load(self, group: Sequence[DumpedTask]) -> None:
        setting = group[0].setting
        plugins = tuple(PluginFile(p.name, self._dump.file(p.id)) for p in setting.plugins)
        try:
            job, class_name, is_alike = self._job_for(setting)
            with self._context.child(plugins) as child:
                contents = Contents(plugins, self._entries(child, group, is_alike))
                wanted = self._wanted(child, contents, class_name)
                self.loaded.known += len(contents.entries) - len(wanted)
                if wanted:
                    self._store(child, job, class_name, replace(contents, entries=wanted))
        except (BadInput, PluginFailed) as error:
            self.loaded.left_out += [
                f"{task.name}, for {setting.device_class}: {error}" for task in group
            ]

    def _job_for(self, setting: Setting) -> tuple[JobSpec, str, bool]:
        """With its class, and whether that is the one that the records were timed on."""
        fields = setting.model_dump(include={"tolerance", "build_timeout_s", "run_timeout_s"})
        fields |= {"workloads": [{"ir_json": "loaded"}], "search": False, "reuse": False}
        fields |= {"name": self._spec.name, "isa": isas.isa_of(setting.device_class)}
        fields["plugins"] = [plugin.id for plugin in setting.plugins]
        fields["plugin_names"] = {plugin.id: plugin.name for plugin in setting.plugins}
        with self._context.database.read() as session:
            own = isas.offered_class(setting.device_class)
            is_here = own in (each.name for each in fleet.offered_classes(session))
            offered = resolve_class(
                session, self._spec.device or (own if is_here else setting.kind)
            )
            if offered.kind != setting.kind:
                raise BadInput(
                    f"class {offered.name} is not of its kind; give a {setting.kind} device"
                )
            job = parse_job(fields | {"device": offered.name})
            class_name = class_name_for(session, job)
            return (
                job,
                class_name,
                class_name == setting.device_class and _has_target(offered, job, setting),
            )

    def _entries(self, child: Child, group: Sequence[DumpedTask], is_alike: bool) -> list[Entry]:
        entries: list[Entry] = []
        leaders: dict[int, int] = {}
        for task in sorted(group, key=lambda task: task.conditions.rival_of is not None):
            try:
                entry = _entry(child, task, len(entries), leaders)
            except (BadInput, Fault) as error:
                self.loaded.left_out.append(f"{task.name}: {error}")
                continue
            leaders.setdefault(task.workload, len(entries))
            entries.append(replace(entry, history=task.trials if is_alike else ()))
        return entries

    def _wanted(self, child: Child, contents: Contents, class_name: str) -> list[Entry]:
        """Those with something new, and their rivals."""
        matches, groups = match_all(self._context, child, contents), set()
        with self._context.database.read() as session:
            for position, match in enumerate(matches):
                entry, own = match.entry, match.workload.id
                leader = None if entry.group == position else matches[entry.group].workload.id
                conditions = entry.conditions.model_copy(update={"rival_of": leader})
                task = own and tasks.find(session, own, class_name, conditions)
                if not task or dumps.lacks_any(session, task, match.traces):
                    groups.add(entry.group)
        kept = [n for n, entry in enumerate(contents.entries) if entry.group in groups]
        return [
            replace(contents.entries[n], group=kept.index(contents.entries[n].group)) for n in kept
        ]

    def _store(self, child: Child, job: JobSpec, class_name: str, contents: Contents) -> None:
        context = self._context
        # Without the modules and traces, which every answer about the job would repeat.
        job.workloads = [
            each.workload.model_copy(update={"traces": []}) for each in contents.entries
        ]
        for key in job.upload_ids:
            with context.database.write(notify=False) as session:
                blobs.put(session, self._dump.file(key), uploaded=True)
        with context.database.read() as session:
            submission.admit(context, session, job)
        request = JobRequest(job, self._token_name)
        self.loaded.jobs.append(submission.store(context, request, child, class_name, contents))
        self.loaded.added += len(contents.entries)


def _has_target(offered: DeviceClass, job: JobSpec, setting: Setting) -> bool:
    """Two clusters may give one name to different machines."""
    hardware = offered.described
    hardware = isas.restrict(hardware, job.isa) if hardware and job.isa else hardware
    return hardware is not None and hardware.target == setting.target


def _entry(child: Child, task: DumpedTask, position: int, leaders: dict[int, int]) -> Entry:
    request = steps.ParseRequest(WorkloadSpec(ir_json=task.module_json), "its function", None)
    function, *others = child.run(steps.PARSE, request, PARSE_LIMIT_S).functions
    conditions, names, arguments = (
        task.conditions,
        task.argument_names,
        function.signature.arguments,
    )
    named = {*conditions.constants, *conditions.ranges, *conditions.sample_names}
    if others or len(names) != len(arguments) or not named <= {*range(len(names))}:
        raise BadInput("its conditions do not fit its function; dump it again")
    if (rival_of := conditions.rival_of) is not None and rival_of not in leaders:
        raise BadInput("the implementation that it is checked against is not in the dump")
    best = [trial.trace for trial in task.trials if trial.outcome == "ok"][:_MEASURED_AGAIN]
    workload = WorkloadSpec(
        ir_json="loaded",
        name=task.name,
        constants=[names[n] for n in conditions.constants],
        inputs=conditions.inputs_blob,
        traces=best,
    )
    group = position if rival_of is None else leaders[rival_of]
    own = conditions.model_copy(update={"rival_of": None})
    return Entry(workload, function, own, names, group, keeps_its_name=True)
