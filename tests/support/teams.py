"""Teams that compete on the fake cluster. A pod's name begins with its namespace."""

import itertools
from collections import Counter

from gpubus.inputs.nodes import GpuSpec
from pipeline.teams import QUEUE_LABEL, USER_ANNOTATION
from tests.support.site import Site, job

T4 = GpuSpec(model="Tesla T4", memory_mib=16384, reserved_mib=0)
H100 = GpuSpec(model="NVIDIA H100 80GB HBM3", memory_mib=81920, reserved_mib=0)
KEEP = {"kai.scheduler/preemptibility": "non-preemptible"}
HOUR = 3600


class Org(Site):
    """Every victim's controller replaces it."""

    def __init__(self, *widths, objects=(), **settings):
        super().__init__(*widths, **settings)
        self._numbers = itertools.count()
        self.apply(*objects)

    def pods(self, namespace, count=1, *, size=1, user="", queue="", model="", **options):
        """The manifests of so many jobs, each of one card unless something else is asked."""
        options = options if options.keys() & {"gpu", "mem"} else options | {"gpu": 1}
        notes = {USER_ANNOTATION: user} if user else {}
        notes |= {"nvidia.com/use-gputype": model} if model else {}
        labels = options.pop("labels", {}) | ({QUEUE_LABEL: queue} if queue else {})
        found = []
        for _ in range(count):
            name = f"{namespace}-{next(self._numbers):04}"
            self.recreated.add(name)
            for manifest in job(f"{namespace}/{name}", size, labels=labels, **options):
                own = manifest["metadata"]
                own["annotations"] = own.get("annotations", {}) | notes
                found.append(manifest)
        return found

    def ask(self, namespace, count=1, **options):
        """Returns their names, once all has settled."""
        self.apply(*(manifests := self.pods(namespace, count, **options)))
        self.rest()
        return [each["metadata"]["name"] for each in manifests]

    def rest(self):
        before = -1
        while before != (before := len(self.evicted)):
            self.run(4)

    def running(self, namespace=None):
        pods = (p for p in self.view.pods.values() if p.node and not p.terminating)
        return sorted(pod.name for pod in pods if namespace in (None, pod.namespace))

    def split(self, node=None):
        """How many pods each namespace runs."""
        pods = (p for p in self.view.pods.values() if p.node and node in (None, p.node))
        return dict(Counter(pod.namespace for pod in pods))

    def churn(self, ends, **options):
        """End the oldest pod so many times, while its team keeps asking. Returns the victims."""
        before = len(self.evicted)
        for _ in range(ends):
            pods = [pod for pod in self.view.pods.values() if pod.node]
            oldest = min(pods, key=lambda pod: (self.view.ledger.get(pod.uid).started_at, pod.uid))
            self.end(oldest.uid)
            self.ask(oldest.namespace, queue=oldest.payer.queue, **options)
        return self.evicted[before:]
