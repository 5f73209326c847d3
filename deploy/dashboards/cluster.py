"""How full is the cluster, what is wasted, and why do pods wait?"""

from deploy.dashboards.board import BAD_ABOVE_ZERO, MIB, Board, Column
from deploy.dashboards.queries import once, series

_QUANTILES = {"median": 0.5, "99th percentile": 0.99}


def board() -> Board:
    page = Board("cluster", "Cluster", "Allocation, use, waste and waiting pods.")
    _headlines(page)
    _allocation(page)
    _waste(page)
    _queue(page)
    _idle(page)
    _trouble(page)
    return page


def _headlines(page: Board) -> None:
    usable = once("usable_mib")
    page.number("GPUs", "Cards on nodes that have an agent.", once("gpus"))
    page.number(
        "Booked", "Of all usable memory.", f"{once('booked_mib')} / {usable}", "percentunit"
    )
    page.number(
        "In use",
        "Measured, of all usable memory.",
        f"{once('measured_mib')} / {usable}",
        "percentunit",
    )
    page.number(
        "Waiting pods",
        "GPU pods that were turned away.",
        once("waiting_pods"),
        colors=((None, "green"), (1, "orange")),
    )
    page.number(
        "Failed GPUs",
        "Cards with a fault.",
        f"max({series('gpus')} - {series('gpus_healthy')})",
        colors=BAD_ABOVE_ZERO,
    )
    page.number(
        "Silent nodes",
        "Nodes whose agent's lease has expired.",
        f"max({series('nodes')} - {series('nodes_alive')})",
        colors=BAD_ABOVE_ZERO,
    )


def _allocation(page: Board) -> None:
    page.row("Allocation")
    page.graph(
        "GPU memory",
        "Available is what is neither booked, in use nor stranded.",
        {kind: once(f"{kind}_mib") for kind in ("usable", "booked", "measured", "available")},
        MIB,
    )
    booked, usable = once("model_booked_mib", "model"), once("model_usable_mib", "model")
    page.table(
        "By model",
        "An unused card is one that a pod could have whole.",
        ["model"],
        [
            Column("Cards", once("model_gpus", "model")),
            Column("Unused", once("model_unused_gpus", "model")),
            Column("Memory", usable, MIB),
            Column("Booked", f"{booked} / {usable}", "percentunit"),
        ],
    )
    booked = once("namespace_booked_mib", "pod_namespace")
    used = once("namespace_measured_mib", "pod_namespace")
    page.graph(
        "Booked by namespace",
        "The 15 largest.",
        {"{{pod_namespace}}": f"topk(15, {booked})"},
        MIB,
        stacked=True,
    )
    page.table(
        "Booked beside used",
        "Use counts only on cards that say whose memory is whose.",
        ["pod_namespace"],
        [
            Column("Booked", booked, MIB),
            Column("In use", used, MIB),
            Column("Idle", f"clamp_min({booked} - {used}, 0)", MIB),
        ],
    )


def _waste(page: Board) -> None:
    page.row("Waste and waiting")
    page.graph(
        "Stranded memory",
        "Free memory that an ordinary pod cannot have, by cause.",
        {"{{reason}}": f"{once('stranded_mib', 'reason')} > 0"},
        MIB,
        span=8,
        stacked=True,
        empty="None",
    )
    page.graph(
        "Waiting pods by reason",
        "Each pod counts once. `gpubus why POD` has the details.",
        {"{{reason}}": f"{once('pods_waiting', 'reason')} > 0"},
        span=8,
        stacked=True,
        empty="None",
    )
    page.graph(
        "Longest wait",
        "The age of the oldest waiting pod.",
        {"oldest pod": once("longest_wait_seconds")},
        "s",
        span=8,
    )


def _queue(page: Board) -> None:
    page.row("Queue")
    page.graph(
        "Jobs in the queue",
        "Pods and gangs by state. `gpubus queue` lists them.",
        {"{{kind}} {{state}}": f"{once('queue_jobs', 'kind, state')} > 0"},
        span=6,
        stacked=True,
        empty="None",
    )
    waits = f"sum by (le) (rate({series('wait_seconds_bucket')}[30m]))"
    page.graph(
        "Wait until the bind",
        "Of the pods that were bound in the last half hour.",
        {name: f"histogram_quantile({part}, {waits})" for name, part in _QUANTILES.items()},
        "s",
        span=6,
        empty="No binds",
    )
    page.graph(
        "Held but idle cards",
        "Empty cards that are kept for a job that does not fit yet.",
        {"cards": once("held_idle_gpus")},
        span=6,
    )
    page.graph(
        "Gangs that failed to start",
        "In the last ten minutes. The members' events give the cause.",
        {
            "aborted": f"sum(increase({series('gang_aborts_total')}[10m]))",
            "pods rolled back": f"sum(increase({series('gang_evictions_total')}[10m]))",
        },
        span=6,
    )


def _idle(page: Board) -> None:
    page.row("Idle pods")
    gpus, idle, pods, unknown, unused = (
        once(f"namespace_{name}", "pod_namespace")
        for name in ("gpus", "idle_gpus", "idle_pods", "unknown_pods", "unused_mib")
    )
    page.graph(
        "Idle GPUs by namespace",
        "Booked by pods that have had no load for 10 minutes. `gpubus idle` names them.",
        {"{{pod_namespace}}": f"topk(15, {idle})"},
        stacked=True,
        empty="None",
    )
    page.table(
        "Booked beside idle",
        "A pod whose load cannot be read, as under MIG, is unknown and never idle.",
        ["pod_namespace"],
        [
            Column("GPUs", gpus),
            Column("Idle GPUs", idle),
            Column("Idle pods", pods),
            Column("Unknown pods", unknown),
            Column("Beyond peak", unused, MIB),
        ],
    )


def _trouble(page: Board) -> None:
    page.row("Where to look")
    page.table(
        "Most stranded cards",
        "The 20 largest.",
        ["node", "gpu", "reason"],
        [Column("Stranded", f"topk(20, {once('gpu_stranded_mib', 'node, gpu, reason')})", MIB)],
        span=8,
        empty="None",
    )
    drift = f"sum by (node, kind) ({once('drift_mib', 'node, uuid, kind')})"
    page.table(
        "Use beyond the bookings",
        "The 20 largest. The pods' events say more.",
        ["node", "kind"],
        [Column("Excess", f"topk(20, {drift})", MIB)],
        span=8,
        empty="None",
    )
    failed = (
        f"{once('gpu_pods', 'node, gpu, uuid')} and {once('gpu_healthy', 'node, gpu, uuid')} == 0"
    )
    page.table(
        "Failed cards",
        "`gpubus top node NAME` names the fault.",
        ["node", "gpu", "uuid"],
        [Column("Pods", failed)],
        span=8,
        empty="None",
    )
