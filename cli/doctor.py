"""The output of `midspan doctor`."""

import json
from contextlib import closing

import msgspec

from midspan.doctor.finding import Finding, Report
from midspan.launcher.nats_server import installed_nats_server
from midspan.shared.config.settings import Settings
from midspan.shared.host.text import printable


def print_doctor(settings: Settings, as_json: bool) -> int:
    """Returns the exit status: 1 if any check fails."""
    from midspan.doctor.examination import examine

    findings = []
    with closing(examine(settings, installed_nats_server(settings.cache_dir))) as examination:
        for finding in examination:
            findings.append(finding)
            if not as_json:
                print(_line(finding), flush=True)
    failed = sum(finding.status == "failed" for finding in findings)
    if as_json:
        print(json.dumps(msgspec.to_builtins(Report(ok=not failed, checks=findings)), indent=2))
    else:
        print(f"\n{failed} of {len(findings)} checks failed" if failed else "\nno check failed")
    return int(failed > 0)


def _line(finding: Finding) -> str:
    """Some of it is a broker's or a cloud's own words, which must not steer the terminal."""
    status = "FAILED" if finding.status == "failed" else finding.status
    remedy = f" -> {finding.remedy}" if finding.remedy else ""
    return printable(f"{status:<8}{finding.name:<29} {finding.detail}{remedy}")
