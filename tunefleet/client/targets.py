"""Which device classes a stock target can mean."""

from collections.abc import Mapping
from typing import Any

import tvm

from tunefleet.client.client import Client
from tunefleet.core import isas
from tunefleet.errors import BadInput

_CORES = "num-cores"


def class_for(client: Client, target: Any, device: str | None = None) -> str:
    """As in stock TVM, `num-cores` is only advice: it chooses among classes, but bars none."""
    stated, devices = stated_in(target), client.devices()
    wanted = device and client.resolve(isas.offered_class(device)).lower()
    isa = isas.isa_of(device or "") or isa_in(stated)
    known = {d.device_class: d.target for d in devices if wanted in (None, d.device_class, d.kind)}
    if isa is not None:
        # The server says so if the class cannot run it.
        known = {name: theirs | {"mcpu": isa} for name, theirs in known.items()}
    live = {each.device_class for each in devices if each.state != "offline"}
    gaps = {name: differences(stated, theirs) for name, theirs in known.items()}
    ranks = {name: (name not in live, bool(gap)) for name, gap in gaps.items() if gap <= {_CORES}}
    best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) > 1:
        raise BadInput(f"'target' fits several classes; give a device from {', '.join(best)}")
    if not best:
        offers = (
            "; ".join(f"{d.device_class} is {_facts(d.target)}" for d in devices) or "it has none"
        )
        raise BadInput(f"'target' is {stated}, and the cluster has no such device ({offers})")
    return isas.class_name(best[0], isa)


def isa_in(stated: Mapping[str, str]) -> str | None:
    """LLVM takes the levels of x86-64 for names of CPUs."""
    return stated["mcpu"] if stated.get("mcpu") in isas.NAMES else None


def stated_in(target: Any) -> dict[str, str]:
    """What it says of its hardware. Its other options do not change which schedule is best."""
    config = (
        target if isinstance(target, tvm.target.Target) else tvm.target.Target(target)
    ).export()
    return _facts(config)


def differences(stated: Mapping[str, str], class_target: Mapping[str, Any]) -> set[str]:
    theirs = _facts(class_target)
    return {name for name, value in stated.items() if theirs.get(name) != value}


def _facts(config: Mapping[str, Any]) -> dict[str, str]:
    facts = {name: str(config[name]) for name in ("kind", "mcpu", "num-cores") if name in config}
    if "mtriple" in config:
        facts["mtriple"] = str(config["mtriple"]).partition("-")[0].replace("arm64", "aarch64")
    if "arch" in config:
        facts["arch"] = str(config["arch"]).removesuffix("a")
    # What TVM assumes where nothing was said, and no class has.
    return {name: value for name, value in facts.items() if value not in ("generic", "sm_50")}
