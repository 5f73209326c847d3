"""The hand-over on scripted reads."""

import base64
import json

from agents.mig import Partitioner
from agents.plugin import handover
from agents.plugin.answer import AnswerSettings
from agents.plugin.checkpoint import FILE_NAME, read_checkpoint
from agents.plugin.tickets import Tickets
from agents.pod_resources import wire as pod_resources


class Node:
    """The kubelet's list and checkpoint, and the API server's pods."""

    def __init__(self, folder, cards, partitioner=None):
        self.folder, self.pods, self.entries = folder, [], []
        self.before_list = lambda: None
        self.settings = AnswerSettings()
        self.delivery, self.driver, self.answers, self.guards = None, None, [], []
        self.cards, self.partitioner = cards, partitioner or Partitioner(None)

    @property
    def plugin(self):
        """Each is that of an agent that has just started."""
        return handover.Handover(
            "n",
            self.folder,
            self,
            self,
            lambda: self.cards,
            self.partitioner,
            self.settings,
            delivery=self.delivery,
            driver=lambda: self.driver,
            tickets=Tickets(self.folder),
            guards=self.guards,
        )

    async def call(self, method, path, **options):
        if method != "GET":
            listed = [{key: p["metadata"][key] for key in ("name", "namespace")} for p in self.pods]
            return pod_resources.ListResponse(pod_resources=listed).SerializeToString()
        if waiting := self.before_list():
            await waiting
        return json.dumps({"metadata": {}, "items": self.pods}).encode()

    def add(self, manifest, **status):
        manifest["metadata"]["uid"], manifest["status"] = manifest["metadata"]["name"], status
        self.pods.append(manifest)
        return manifest

    def store(self, uid, name, ids, answer, resource="nvidia.com/gpu"):
        self.answers.append(answer)
        entry = {"PodUID": uid, "ContainerName": name, "ResourceName": resource}
        stored = base64.b64encode(answer.SerializeToString()).decode()
        self.entries.append(entry | {"DeviceIDs": {"-1": ids}, "AllocResp": stored})
        self.save()

    def save(self):
        data = {"Data": {"PodDeviceEntries": self.entries}}
        (self.folder / FILE_NAME).write_text(json.dumps(data))

    async def admit(self, manifest):
        """Returns the variables of each container's answer. With tickets, the pod still waits."""
        spec, given = self.add(manifest)["spec"], {}
        for each in (*spec.get("initContainers", ()), *spec["containers"]):
            answer = await self.plugin.allocate(int(each["resources"]["limits"]["nvidia.com/gpu"]))
            self.store(manifest["metadata"]["uid"], each["name"], [str(len(self.entries))], answer)
            given[each["name"]] = {variable.key: variable.value for variable in answer.envs}
        phase = "Running" if self.plugin.blank_ticket() is None else "Pending"
        manifest["status"] = {"phase": phase, "startTime": "now"}
        return given

    async def start(self, position=-1, plugin=None):
        """Returns what the runtime adds to that container for its ticket, if it has one."""
        entry = read_checkpoint(self.folder)[position]
        await (plugin or self.plugin).verify(entry.device_ids)
        if not entry.ticket:
            return None
        spec = (self.folder / f"run/cdi/gpubus.io-ticket-{entry.ticket}.json").read_text()
        edits = json.loads(spec)["devices"][0]["containerEdits"]
        return edits | {"env": dict(text.split("=", 1) for text in edits["env"])}
