"""Keeps released import paths working: an old path gives the very same module as the new one."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "consumers.compat.model_reads": "consumers.compat.gpu_scheduler_reads",
    "consumers.compat.model_verbs": "consumers.compat.gpu_scheduler_verbs",
    "consumers.decisions": "consumers.controllers.decisions",
    "consumers.extender.budgets": "consumers.controllers.pdbs",
    "consumers.extender.history": "consumers.api.history",
    "consumers.extender.listing": "consumers.api.models",
    "consumers.extender.nudger": "consumers.controllers.requeue",
    "consumers.extender.planning": "consumers.api.plan",
    "consumers.extender.preemptor": "consumers.controllers.preemption",
    "consumers.extender.probes": "consumers.api.probes",
    "consumers.extender.reads": "consumers.api.lists",
    "consumers.extender.status": "consumers.api.status",
    "consumers.extender.turns": "consumers.api.throttle",
    "consumers.extender.why": "consumers.api.why",
    "consumers.findings": "consumers.controllers.findings",
    "consumers.janitor": "consumers.controllers.node_gc",
    "consumers.mirror.crds": "consumers.compat.crds",
    "consumers.nos": "consumers.compat.nos",
    "consumers.placement.arrange": "consumers.placement.fit.containers",
    "consumers.placement.cards": "consumers.placement.fit.card",
    "consumers.placement.claims": "consumers.placement.preemption.nomination",
    "consumers.placement.diagnosis": "consumers.explain.diagnosis",
    "consumers.placement.memo": "consumers.placement.index.cache",
    "consumers.placement.mig": "consumers.placement.fit.mig",
    "consumers.placement.obstacles": "consumers.explain.obstacles",
    "consumers.placement.planner": "consumers.explain.planner",
    "consumers.placement.remedies": "consumers.explain.remedies",
    "consumers.placement.screen": "consumers.placement.index.filter",
    "consumers.placement.shrinking": "consumers.explain.smaller_requests",
    "consumers.placement.survey": "consumers.placement.evaluator",
    "consumers.placement.trial": "consumers.placement.leftover",
    "consumers.placement.victims": "consumers.placement.preemption.victims",
    "consumers.tenures": "consumers.accounting",
    "consumers.warden": "consumers.controllers.drift",
    "gpubus.access": "gpubus.client.discovery",
    "gpubus.figures": "gpubus.render.format",
    "gpubus.grid": "gpubus.render.grid",
    "gpubus.history_tables": "gpubus.render.history",
    "gpubus.kubeconfig": "gpubus.client.kubeconfig",
    "gpubus.plan_tables": "gpubus.render.plan",
    "gpubus.scope": "gpubus.client.scope",
    "gpubus.tables": "gpubus.render.nodes",
    "gpubus.use": "gpubus.render.usage",
    "gpubus.use_tables": "gpubus.render.pods",
    "gpubus.why_tables": "gpubus.render.why",
    "gpubus.workload_tables": "gpubus.render.workloads",
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


sys.meta_path.append(_Finder())
