"""Prints what is wrong with this host and its cluster, and how to mend it."""

import itertools
import json
import sys

from tunefleet.service.launch import Launch, Service
from tunefleet.service.running import run_service
from tunefleet.service.settings import Settings
from tunefleet_workers.doctor.cluster_checks import check_cluster
from tunefleet_workers.doctor.host_checks import check_host


def main(settings: Settings, launch: Launch) -> None:
    findings = []
    for finding in itertools.chain(check_host(settings), check_cluster(settings)):
        findings.append(finding)
        if not launch.as_json:
            print(f"{finding.status:<8}{finding.check:<10}{finding.detail}", flush=True)
    if launch.as_json:
        print(json.dumps({"items": [f.model_dump() for f in findings], "next": None}, indent=2))
    sys.exit(int(any(finding.status == "failed" for finding in findings)))


if __name__ == "__main__":
    run_service(Service.DOCTOR, main)
