"""The kube-scheduler configuration that gpubus needs."""

from typing import Any

from pipeline.request import SCHEDULER_NAME
from pipeline.routing import BOOKED_RESOURCES


def stock_config(kubeconfig: str) -> dict[str, Any]:
    """A scheduler as every cluster has one. It knows nothing of gpubus."""
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": False},
        "clientConnection": {"kubeconfig": kubeconfig, "qps": 2000, "burst": 2000},
    }


def scheduler_config(extender_url: str, kubeconfig: str) -> dict[str, Any]:
    """The second scheduler, to which the webhook routes GPU pods."""
    # These scores would scatter what the policy packs.
    spreaders = [{"name": "NodeResourcesFit"}, {"name": "NodeResourcesBalancedAllocation"}]
    # By default every Deployment is spread over nodes. A pod's own constraints still apply.
    unspread = {"defaultingType": "List", "defaultConstraints": []}
    profile = {
        "schedulerName": SCHEDULER_NAME,
        "plugins": {"preScore": {"disabled": spreaders}, "score": {"disabled": spreaders}},
        "pluginConfig": [{"name": "PodTopologySpread", "args": unspread}],
    }
    extender = {"urlPrefix": extender_url, "nodeCacheCapable": True}
    booking = extender | {
        "preemptVerb": "preempt",
        "bindVerb": "bind",
        # Pods without these never depend on us. Each MIG profile is named, since ignoring NVIDIA's
        # whole group would ignore its network cards too.
        "managedResources": [
            {"name": name, "ignoredByScheduler": True} for name in BOOKED_RESOURCES
        ],
        # If it were ignorable, GPU pods would be bound with no card while we are down.
        "ignorable": False,
        # A gang's members wait in bind for up to 60 s, and are then bound. The price is that a
        # frozen leader can stall a preempt call for as long.
        "httpTimeout": "75s",
    }
    # An entry of its own, so that pods without GPUs are scored too, yet can do without us, and
    # so that a frozen server holds up a cycle only briefly. Bind repeats all that filter checks.
    scoring = extender | {
        "filterVerb": "filter",
        "prioritizeVerb": "prioritize",
        # So low that a pod's own affinity and spread still outweigh the policy.
        "weight": 1,
        "ignorable": True,
        "httpTimeout": "5s",
    }
    return stock_config(kubeconfig) | {
        # Sampling comes before the extender and is not topped up: it could hide the one fit.
        "percentageOfNodesToScore": 100,
        "profiles": [profile],
        "extenders": [booking, scoring],
    }


def in_cluster_config(extender_url: str, namespace: str, tls_folder: str) -> dict[str, Any]:
    """The same scheduler as replicated pods, which show the server a client certificate."""
    config = scheduler_config(extender_url, "")
    files = {"caFile": "ca.crt", "certFile": "tls.crt", "keyFile": "tls.key"}
    for extender in config["extenders"]:
        extender["enableHTTPS"] = True
        extender["tlsConfig"] = {key: f"{tls_folder}/{name}" for key, name in files.items()}
    return config | {
        "leaderElection": {
            "leaderElect": True,
            "resourceNamespace": namespace,
            "resourceName": "gpubus-scheduler",
        },
        # With no kubeconfig it uses its service account, on an API server that others share.
        "clientConnection": {"qps": 200, "burst": 400},
    }
