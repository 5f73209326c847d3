"""The kubelet tests' sandbox with 65,536 user ids, which images and the chart's pods need.

Only root may map so many. None of them is one of the machine's users, so that nothing inside runs
as its root.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpubus.local import install
from tests.kubelet.rig import sandbox

FIRST_ID = 200000
_DISK = "GPUBUS_TEST_DISK"
_SELF = [sys.executable, "-B", "-m", "tests.runtime.rig.sandbox"]
_UNSHARE = "unshare --mount --net --pid --uts --ipc --cgroup --fork --kill-child --mount-proc"
_NEW_USERS = 0x10000000


def disk():
    """The one folder of the machine that can be written from inside."""
    return Path(os.environ[_DISK])


@contextlib.contextmanager
def scratch():
    """Makes that folder. Image layers do not unpack on tmpfs."""
    install.cache_dir().mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="scratch-", dir=install.cache_dir()))
    folder.chmod(0o755)
    os.chown(folder, FIRST_ID, FIRST_ID)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def run(folder, *command, limit_s=1500):
    """Returns the command's status."""
    entry = ["unshare", "--mount", *_SELF]
    limited = ["timeout", "-sKILL", str(limit_s), *map(str, command)]
    return subprocess.call(
        ["setpriv", "--pdeathsig=KILL", *entry, *limited],
        cwd=sandbox.REPOSITORY,
        env=sandbox.environment() | {_DISK: str(folder)},
        stdin=subprocess.DEVNULL,
    )


def _enter(command):
    sandbox.expose()
    sandbox.mount("--bind", disk(), disk())
    # A map must be written from outside its namespace, so a child stays behind to do it.
    own, (entered, enters) = os.getpid(), os.pipe()
    if not (child := os.fork()):
        os.close(enters)
        os.read(entered, 1)
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{own}/{name}").write_text(f"0 {FIRST_ID} 65536\n")
        os._exit(0)
    failed = ctypes.CDLL(None).unshare(_NEW_USERS)
    os.close(enters)
    if os.waitpid(child, 0)[1] or failed:
        sys.exit("cannot make a user namespace")
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    inside = [*_UNSHARE.split(), *sandbox.SELF, "isolate", *command]
    os.execvp("setpriv", ["setpriv", "--pdeathsig=KILL", *inside])


if __name__ == "__main__":
    os.umask(0o022)
    _enter(sys.argv[1:])
