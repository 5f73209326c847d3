"""The hand-over on scripted reads."""

import base64
import json

from agents.mig import Partitioner
from agents.plugin import handover
from agents.plugin.answer import AnswerSettings
from agents.plugin.checkpoint import FILE_NAME
from agents.pod_resources import wire as pod_resources


class Node:
    """The kubelet's list and checkpoint, and the API server's pods."""

    def __init__(self, folder, cards, partitioner=None):
        self.folder, self.pods, self.entries = folder, [], []
        self.before_list = lambda: None
        self.settings = AnswerSettings()
        self.delivery, self.driver, self.answers = None, None, []
        self.cards, self.partitioner = cards, partitioner or Partitioner(None)

    @property
    def plugin(self):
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
        )

    async def call(self, method, path, **options):
        if method != "GET":
            listed = [{"name": p["metadata"]["name"], "namespace": "default"} for p in self.pods]
            return pod_resources.ListResponse(pod_resources=listed).SerializeToString()
        if waiting := self.before_list():
            await waiting
        return json.dumps({"metadata": {}, "items": self.pods}).encode()

    def add(self, manifest, **status):
        manifest["metadata"]["uid"], manifest["status"] = manifest["metadata"]["name"], status
        self.pods.append(manifest)
        return manifest

    def store(self, uid, name, ids, answer):
        self.answers.append(answer)
        entry = {"PodUID": uid, "ContainerName": name, "ResourceName": "nvidia.com/gpu"}
        stored = base64.b64encode(answer.SerializeToString()).decode()
        self.entries.append(entry | {"DeviceIDs": {"-1": ids}, "AllocResp": stored})
        (self.folder / FILE_NAME).write_text(
            json.dumps({"Data": {"PodDeviceEntries": self.entries}})
        )

    async def admit(self, manifest):
        """Returns each container's variables."""
        spec, given = self.add(manifest)["spec"], {}
        for each in (*spec.get("initContainers", ()), *spec["containers"]):
            answer = await self.plugin.allocate(int(each["resources"]["limits"]["nvidia.com/gpu"]))
            self.store(manifest["metadata"]["uid"], each["name"], [str(len(self.entries))], answer)
            given[each["name"]] = {variable.key: variable.value for variable in answer.envs}
        manifest["status"] = {"phase": "Running", "startTime": "now"}
        return given
