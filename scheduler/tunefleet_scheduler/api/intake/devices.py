"""Which device class a job means."""

import re

from sqlalchemy.orm import Session

from tunefleet.core import isas
from tunefleet.core.hardware import DEVICE_KINDS
from tunefleet.errors import BadInput, suggest
from tunefleet.protocol.spec import ISA_ON_GPU, JobSpec
from tunefleet.protocol.validation import NO_TARGETS
from tunefleet_db.queries import fleet
from tunefleet_db.tables import DeviceClass


def class_name_for(session: Session, spec: JobSpec) -> str:
    offered = resolve_class(session, spec.device)
    if spec.isa is not None:
        if offered.kind != "cpu":
            raise BadInput(ISA_ON_GPU)
        isas.require_runnable(spec.isa, offered.name, offered.described)
    return isas.class_name(offered.name, spec.isa)


def resolve_class(session: Session, wanted: str) -> DeviceClass:
    """The class with this name, or the only one of this kind."""
    classes = fleet.offered_classes(session)
    names, wanted = [known.name for known in classes], wanted.lower()
    if wanted not in names:
        wanted = _without_target(wanted)
    matches = [known for known in classes if wanted in (known.name, known.kind)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        listed = ", ".join(match.name for match in matches)
        raise BadInput(f"device '{wanted}' could mean several classes; choose from {listed}")
    if not names:
        device = "cuda:0" if wanted.startswith("cuda") else "cpu"
        remedy = f"start one with `tunefleet worker measure --device {device}`"
    elif wanted in DEVICE_KINDS:
        remedy = f"start a measure worker on one, or choose from {', '.join(names)}"
    else:
        remedy = suggest(wanted, [*dict.fromkeys(known.kind for known in classes), *names])
    raise BadInput(f"no worker has ever offered the device '{wanted}' ({remedy})")


def _without_target(wanted: str) -> str:
    """Reads TVM's name for a CPU. A target's options cannot be honoured, so they are refused."""
    if re.match(r"(llvm|cuda|c) +-|nvidia/|\{", wanted):
        raise BadInput(f"device '{wanted}' is a TVM target; {NO_TARGETS}")
    if wanted.startswith("cuda:"):
        raise BadInput(f"a job names a class and not one GPU; for '{wanted}', write 'cuda'")
    return "cpu" if wanted == "llvm" else wanted
