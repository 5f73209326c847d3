"""Runs every check, and draws what they found."""

from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from gpubus.doctor import nodes, quotas, scheduler, service
from gpubus.doctor.evidence import Evidence
from gpubus.doctor.findings import Finding, UncheckedError
from gpubus.doctor.preflight import Preflight
from gpubus.render.grid import Grid, Line, Page

_CHECKS: dict[str, Callable[[Evidence], Iterator[Finding]]] = {
    "server": service.server,
    "topics": service.topics,
    "accounts": service.accounts,
    "leases": nodes.leases,
    "cards": nodes.cards,
    "plugins": nodes.plugins,
    "protection": nodes.protection,
    "plain pods": nodes.plain_pods,
    "quotas": quotas.quotas,
    "scheduler": scheduler.scheduler,
    "webhook": service.webhook,
    "certificates": service.certificates,
    "guards": service.guards,
}
_STYLES = {"ok": "", "warning": "yellow", "problem": "red", "unchecked": "yellow"}


def examine(evidence: Evidence) -> list[Finding]:
    findings = []
    for name, check in _CHECKS.items():
        found = []
        try:
            for finding in check(evidence):
                found.append(finding)
        except UncheckedError as error:
            found.append(Finding("unchecked", str(error)))
        if any(finding.level in ("problem", "warning") for finding in found):
            found = [finding for finding in found if finding.level != "ok"]
        findings += [replace(finding, check=name) for finding in found]
    return findings


def draw_preflight(page: Page, found: Preflight) -> None:
    draw_findings(page, found.items)
    grid = Grid("WORKLOAD", "PODS", "IF ROUTED", "WHY", right=["PODS"])
    for row in found.workloads:
        style = "red" if row.outcome == "refused" else ""
        name = f"{row.namespace}/{row.workload}"
        grid.add(name, str(row.pods), row.outcome, row.reasons, style=style)
    page.table(grid)
    page.say("Values for a trial, which takes no pod until you say so (--write-values FILE):")
    page.gap()
    page.lines += map(Line, msgspec.yaml.encode(found.values).decode().splitlines())


def draw_findings(page: Page, findings: list[Finding]) -> None:
    grid = Grid("CHECK", "RESULT", "FINDING")
    for finding in findings:
        lines = [finding.text, *([f"Cure: {finding.cure}"] if finding.cure else [])]
        grid.add(finding.check, finding.level, lines, style=_STYLES[finding.level])
    page.table(grid)
