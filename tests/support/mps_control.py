"""Stands in for `nvidia-cuda-mps-control`: the daemon with `-f`, and otherwise its client."""

import contextlib
import os
import shlex
import socket
import sys
from pathlib import Path


def install(folder: Path) -> Path:
    program = folder / "nvidia-cuda-mps-control"
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__])} "$@"\n')
    program.chmod(0o755)
    return program


def _serve(listener: socket.socket) -> None:
    Path("control").unlink(missing_ok=True)
    listener.bind("control")
    listener.listen()
    Path("nvidia-cuda-mps-control.pid").write_text(str(os.getpid()))
    while True:
        with listener.accept()[0] as client, contextlib.suppress(ConnectionError):
            line = client.recv(1024).strip()
            if line == b"quit":
                Path("quit").touch()
                return
            known = line == b"get_default_active_thread_percentage"
            client.sendall(b"100.0\n" if known else b"Invalid command\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["-h"]:
        sys.exit("  -M, --multiuser-server  Let all users share one server.")
    try:
        os.chdir(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
        with socket.socket(socket.AF_UNIX) as own:
            if sys.argv[1:2] == ["-f"]:
                _serve(own)
            else:
                # The daemon serves one at a time, so a caller that was killed must not hold it.
                line = sys.stdin.buffer.read()
                own.connect("control")
                own.sendall(line)
                own.shutdown(socket.SHUT_WR)
                sys.stdout.buffer.write(own.recv(1024))
    except OSError:
        sys.exit("Cannot find MPS control daemon process")
