"""What stands in the way of an install, and what to know before it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpubus.doctor.evidence import minor_of
from gpubus.doctor.findings import Finding, some
from gpubus.doctor.preflight import values as chart_values
from gpubus.doctor.preflight.gangs import Split
from gpubus.doctor.preflight.survey import OPERATOR_LABEL, PLUGIN, Cluster
from gpubus.doctor.preflight.workloads import Difference

OLDEST_MINOR = 31


def examine(
    cluster: Cluster, workloads: list[Difference], splits: Sequence[Split] = ()
) -> list[Finding]:
    checks = {
        "cluster": _cluster(cluster),
        "nodes": _nodes(cluster),
        "runtime": _runtime(cluster),
        "storage": _storage(cluster),
        "plugins": _plugins(cluster),
        "schedulers": _schedulers(cluster, splits),
        "autoscaler": _autoscaler(cluster),
        "workloads": _workloads(cluster, workloads),
    }
    return [replace(finding, check=name) for name, found in checks.items() for finding in found]


def _cluster(cluster: Cluster) -> Iterator[Finding]:
    text = " on ".join(filter(None, [f"Kubernetes {cluster.version}", cluster.platform]))
    if (minor_of(cluster.version) or 0) < OLDEST_MINOR:
        yield Finding("problem", f"{text} is too old", f"upgrade it to 1.{OLDEST_MINOR} or later")
    else:
        yield Finding("ok", text)
    if "gpubus" in cluster.webhooks:
        cure = "keep your own agent.mode and routing; without a flag, doctor checks the install"
        yield Finding(
            "warning", "gpubus is installed, and these values are for a first trial", cure
        )


def _nodes(cluster: Cluster) -> Iterator[Finding]:
    nodes, label = cluster.gpu_nodes, chart_values.gpu_label(cluster)
    if not nodes:
        cure = f"add one, or label yours {OPERATOR_LABEL}=true, and run this again"
        yield Finding("problem", "no node offers a GPU or has the label of one", cure)
    elif label is None:
        names = [node.metadata.name for node in nodes if OPERATOR_LABEL not in node.labels]
        cure = f"label them {OPERATOR_LABEL}=true, in their pool's settings too"
        yield Finding("warning", f"no agent would run on {some(names)}", cure)
    else:
        yield Finding("ok", f"{len(nodes)} GPU node(s), all with the label {label}")
    if sliced := [node.metadata.name for node in nodes if node.time_sliced]:
        cure = "before such a node shares, give its pods a size with nvidia.com/gpumem"
        yield Finding("warning", f"{some(sliced)}: each card is offered several times", cure)
    if built_in := [
        node.metadata.name for node in nodes if "Bottlerocket" in node.status.node_info.os_image
    ]:
        text = f"{some(built_in)}: Bottlerocket has NVIDIA's plugin built in"
        yield Finding("warning", text, "keep these in observe mode, unless you can turn it off")


def _runtime(cluster: Cluster) -> Iterator[Finding]:
    runtimes = {node.status.node_info.container_runtime_version for node in cluster.gpu_nodes}
    name, policy = chart_values.runtime_class(cluster), cluster.policy
    parts = sorted(filter(None, runtimes))
    if policy:
        parts.append(f"the GPU Operator with CDI {'on' if policy.spec.cdi.enabled else 'off'}")
    text = ", ".join([*parts, f"the RuntimeClass {name}" if name else "no RuntimeClass to use"])
    if policy and policy.spec.cdi.enabled and policy.spec.cdi.nri_plugin_enabled:
        text = "in the Operator's NRI mode, nothing brings the driver into the agent"
        yield Finding("problem", text, "set the Operator's cdi.nriPluginEnabled=false")
    elif cluster.platform == "GKE" and not policy:
        text = "GKE's own plugin also installs the driver, and a pool that is to share needs that"
        cure = "turn the plugin off on that pool, and run GKE's driver installer there yourself"
        yield Finding("warning", text, cure)
    elif not name and (not policy or policy.spec.cdi.enabled):
        cure = "check that NVIDIA's is the default runtime, or create the RuntimeClass nvidia"
        yield Finding("warning", text, cure)
    else:
        yield Finding("ok", text)


def _storage(cluster: Cluster) -> Iterator[Finding]:
    classes = cluster.storage_classes
    if defaults := [name for name, is_default in classes.items() if is_default]:
        yield Finding("ok", f"the accounts get a volume of the class {some(defaults)}")
    else:
        text = "there is no default StorageClass, and the chart's Kafka needs a volume"
        choice = f"one of {some(classes)}" if classes else "a class that you add"
        cure = f"set kafka.persistence.storageClass to {choice}, or use your own Kafka"
        yield Finding("warning", text, cure)


def _plugins(cluster: Cluster) -> Iterator[Finding]:
    running = Counter(
        f"{pod.metadata.namespace}/{pod.metadata.name.rpartition('-')[0]}"
        for pod in cluster.system_pods
        if PLUGIN.search(pod.metadata.name)
    )
    for name, count in sorted(running.items()):
        yield Finding("ok", f"{name} runs on {count} node(s), and must leave one that is to share")
    if not running:
        yield Finding("ok", "no pod of another device plugin runs")
    if any("hami" in name.split("-") for name in cluster.webhooks):
        yield Finding("warning", "HAMi's webhook also takes GPU pods", "follow docs/migrating.md")
    exported = {p.spec.node_name for p in cluster.system_pods if "dcgm" in p.metadata.name}
    if names := [
        node.metadata.name
        for node in cluster.gpu_nodes
        if node.metadata.name in exported
        and node.labels.get("nvidia.com/mig.config", "all-disabled") != "all-disabled"
    ]:
        text = f"{some(names)}: DCGM's exporter can keep a MIG instance from being removed"
        cure = "before such a node shares, label it nvidia.com/gpu.deploy.dcgm-exporter=false"
        yield Finding("warning", text, cure)


def _schedulers(cluster: Cluster, splits: Sequence[Split]) -> Iterator[Finding]:
    left = chart_values.left_schedulers(cluster)
    for name in chart_values.other_schedulers(cluster):
        fate = "keeps its whole-card pods" if name in left else "loses the pods that are routed"
        yield Finding("ok", f"{name} places GPU pods, and {fate}")
    if not chart_values.other_schedulers(cluster):
        yield Finding("ok", "no GPU pod names another scheduler")
    if splits:
        names = [f"{gang} ({member} stays with {scheduler})" for gang, member, scheduler in splits]
        text = f"if routed, {len(splits)} gang(s) would be split and could hang: {some(names)}"
        cure = (
            "name their GPUs in their PodGroups' minResources, or the scheduler gpubus on all pods"
        )
        yield Finding("warning", text, cure)


def _autoscaler(cluster: Cluster) -> Iterator[Finding]:
    names = ["Karpenter"] if "karpenter.sh" in cluster.api_groups else []
    if any("cluster-autoscaler" in pod.metadata.name for pod in cluster.system_pods):
        names.append("Cluster Autoscaler")
    if names:
        text = f"{' and '.join(names)} will not add a share node for a waiting pod"
        cure = (
            "list share pools in server.nodePools, or give them the minimum size that you need, "
            "and limit them by CPU or by nodes, not by GPUs"
        )
        yield Finding("warning", text, cure)
    else:
        yield Finding("ok", "none is seen, though a cloud may run one outside the cluster")


def _workloads(cluster: Cluster, workloads: list[Difference]) -> Iterator[Finding]:
    counts: Counter[str] = Counter()
    for row in workloads:
        counts[row.outcome] += row.pods
    text = f"{len(cluster.gpu_pods)} GPU pod(s)"
    if counts["refused"] or counts["changed"]:
        text += f"; if routed, {counts['refused']} would be refused and {counts['changed']} changed"
        yield Finding("warning", text, "mend them before you route their namespace to gpubus")
    else:
        yield Finding("ok", f"{text}; none would be refused or changed")
