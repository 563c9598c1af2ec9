"""Prints what is wrong with this host and its cluster, and how to mend it."""

import itertools
import json
import sys

from tunefleet import service
from tunefleet.settings import Settings
from tunefleet_workers.doctor.cluster_checks import check_cluster
from tunefleet_workers.doctor.host_checks import check_host


def main(settings: Settings, launch: service.Launch) -> None:
    findings = []
    for finding in itertools.chain(check_host(settings), check_cluster(settings)):
        findings.append(finding)
        if not launch.as_json:
            print(f"{finding.status:<8}{finding.check:<10}{finding.detail}", flush=True)
    if launch.as_json:
        print(json.dumps({"items": [f.model_dump() for f in findings], "next": None}, indent=2))
    sys.exit(int(any(finding.status == "failed" for finding in findings)))


if __name__ == "__main__":
    service.run_service(service.Service.DOCTOR, main)
