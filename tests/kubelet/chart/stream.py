"""A steady stream of pods, for as long as something is done to a release."""

import asyncio
import contextlib

from tests.kubelet.pods import refusal
from tests.kubelet.rig.cri import EXITS_AT_ONCE
from tests.support.manifests import container, pod
from tests.support.servers import background, until


@contextlib.asynccontextmanager
async def stream_of_pods(pods):
    """Gives their names. On leaving, every one must have been created and have run on its card."""
    names, done = [], asyncio.Event()

    async def stream():
        """Each pod is brief, so that the cards never fill. A refusal by the webhook raises."""
        while not done.is_set():
            number = len(names)
            brief = container(gpu=1, mem=256 + number) | {"command": [EXITS_AT_ONCE]}
            await pods.create(pod(f"s{number}", brief, spec={"restartPolicy": "Never"}))
            names.append(f"s{number}")
            await asyncio.sleep(min(2, 0.4 + number / 50))

    async def ended():
        found = {each["metadata"]["name"]: each for each in await pods.items()}
        return all(found[n]["status"]["phase"] in ("Succeeded", "Failed") for n in names) and found

    before = len(pods.runtime.created)
    async with background(stream()) as streaming:
        await until(lambda: len(pods.runtime.created) > before)
        yield names
        done.set()
        await streaming
    found = await until(ended, timeout=150, every=0.5)
    assert [refusal(each) for each in found.values() if refusal(each)] == []
    right, wrong = pods.audit(found)
    assert ({(name, "main") for name in names} - right, wrong) == (set(), set())
    print(f"{len(names)} pods ran meanwhile")
