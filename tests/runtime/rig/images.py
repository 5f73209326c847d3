"""Builds deploy/Dockerfile as it stands, and the other images, offline. Runs in the sandbox."""

import asyncio
import os
import re
from pathlib import Path

from gpubus.local import install
from tests.kubelet.rig.sandbox import REPOSITORY, cover
from tests.runtime.rig import programs
from tests.runtime.rig.sandbox import disk

GPUBUS, SCHEDULER, PAUSE, WORKLOAD = (
    f"localhost/{name}:test" for name in ("gpubus", "scheduler", "pause", "workload")
)
_DOCKERFILE = REPOSITORY / "deploy/Dockerfile"
_BASE = "docker.io/library/" + re.search(r"^FROM (\S+)", _DOCKERFILE.read_text(), re.M)[1]
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def archives():
    return sorted(disk().glob("*.tar"))


async def build():
    cover(Path("/var/cache"))
    folder, buildah = disk() / "build", await programs.buildah()
    folder.mkdir()
    files = {
        "policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
        "registries.conf": "",
        "containers.conf": f'[engine]\nhelper_binaries_dir = ["{await programs.netavark()}"]',
        "pip.conf": "[global]\nno-index = true\nfind-links = /mnt\ndisable-pip-version-check = true",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    env = os.environ | {
        "PATH": f"{buildah.parent}:{os.environ['PATH']}",
        "BUILDAH_ISOLATION": "chroot",
        "CONTAINERS_CONF": str(folder / "containers.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
        "TMPDIR": str(folder),
    }
    store = (f"--root={folder}/store", "--runroot=/run/buildah", "--storage-driver=overlay")

    async def call(verb, *arguments):
        policy = f"--signature-policy={folder}/policy.json"
        await programs.run(buildah, *store, verb, policy, *arguments, env=env)

    async def image(name, context, *flags):
        await call("build", "--pull=never", "--network=host", f"--tag={name}", *flags, context)
        if name != _BASE:
            archive = disk() / f"{Path(name).name.partition(':')[0]}.tar"
            await call("push", name, f"docker-archive:{archive}:{name}")

    async def derived(name, context, *lines):
        file = folder / f"{Path(name).name}.containerfile"
        file.write_text("\n".join(lines))
        await image(name, context.resolve(), f"--file={file}")

    base, binaries = f"FROM {_BASE}", await install.kubernetes_bin()
    await derived(_BASE, await programs.base_files(), "FROM scratch", "COPY . /", f"ENV PATH={_PATH}")  # fmt: skip
    offline = (f"{await programs.wheels()}:/mnt:ro", f"{folder}/pip.conf:/etc/pip.conf:ro")
    await image(GPUBUS, REPOSITORY, f"--file={_DOCKERFILE}", *(f"--volume={v}" for v in offline))
    await derived(SCHEDULER, binaries, base, "COPY kube-scheduler /usr/local/bin/")
    await derived(PAUSE, binaries, base, 'ENTRYPOINT ["sleep", "inf"]')
    await derived(WORKLOAD, binaries, base, "ENV NVIDIA_VISIBLE_DEVICES=all")  # As CUDA's images.


if __name__ == "__main__":
    asyncio.run(build())
