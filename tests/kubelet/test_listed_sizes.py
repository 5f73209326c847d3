"""What a real kubelet makes of the sizes that the server lists on its node."""

from pipeline.device_classes import UNLIMITED
from pipeline.manifests import HAMI_MEMORY
from tests.kubelet.pods import booking
from tests.kubelet.rig.agent import NODE
from tests.support.manifests import pod


async def test_it_keeps_the_amount_and_admits_sizes_in_bytes(rig, pods):
    async def write(amount):
        status = {"capacity": {HAMI_MEMORY: amount}, "allocatable": {HAMI_MEMORY: amount}}
        await pods.api.call("PATCH", f"/api/v1/nodes/{NODE}/status", {"status": status})

    await write(UNLIMITED)
    try:
        await rig.start_agent(1)  # The kubelet writes its status once more, to offer the slots.
        (node,) = await pods.items("/api/v1/nodes")
        assert node["status"]["allocatable"][HAMI_MEMORY] == UNLIMITED
        for name in ("a", "b"):
            assert await pods.run(pod(name, gpu=1, mem="15Gi"), booking(main=(0, 15360))) is None
    finally:
        await write(None)
