"""Wires Kubernetes to a server as the installed gpubus would, which may be another checkout's."""

import argparse
import asyncio
import json
from pathlib import Path

from gpubus.local.commands import CERT_FILE, KUBECONFIG
from gpubus.local.webhook import register_webhook
from gpubus.scheduler_config import scheduler_config

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("config", type=Path, help="to write, in the control plane's folder")
    parser.add_argument("--webhook-port", type=int, help="register the webhook too")
    args = parser.parse_args()
    folder = args.config.parent
    args.config.write_text(json.dumps(scheduler_config(args.url, str(folder / KUBECONFIG))))
    if args.webhook_port:
        asyncio.run(register_webhook(folder / KUBECONFIG, args.webhook_port, folder / CERT_FILE))
