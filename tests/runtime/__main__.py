"""`make test-runtime`: fetches the programs, builds the images, and runs pytest in the sandbox."""

import asyncio
import os
import shutil
import sys

from gpubus.local import install
from tests.chart.helm import helm_program
from tests.runtime.rig import programs, sandbox

_NEEDED = ("apt-get", "dpkg-deb", "gcc", "go", "ip", "setpriv", "unshare")
_PYTEST = ("-m", "pytest", "-p", "no:cacheprovider", "--log-disable=aiokafka")


async def _build_images(folder):
    needs = (programs.buildah, programs.netavark, programs.base_files, programs.wheels)
    await asyncio.gather(install.kubernetes_bin(), *(fetch() for fetch in needs))
    print("Building the images", flush=True)
    command = (sys.executable, "-m", "tests.runtime.rig.images")
    if await asyncio.to_thread(sandbox.run, folder, *command):
        raise RuntimeError("the images did not build")


async def _prepare(folder):
    needs = (programs.toolkit, programs.containerd, install.java, install.kafka_jars, helm_program)
    await asyncio.gather(_build_images(folder), *(fetch() for fetch in needs))


if __name__ == "__main__":
    if os.getuid():
        sys.exit("only root can give the sandbox its user ids; run this as root")
    if missing := [name for name in _NEEDED if not shutil.which(name)]:
        sys.exit(f"these tests need {', '.join(missing)}; install them")
    os.umask(0o022)
    with sandbox.scratch() as folder:
        asyncio.run(_prepare(folder))
        named = any(each.startswith("tests/") for each in sys.argv[1:])
        tests = [] if named else ["tests/runtime/test_containers.py"]
        sys.exit(sandbox.run(folder, sys.executable, *_PYTEST, *tests, *sys.argv[1:]))
