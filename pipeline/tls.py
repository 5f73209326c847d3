"""Checking a server's certificate as Go's and Java's clients do."""

import ssl
from pathlib import Path


def trusting(ca_file: Path | str | None) -> ssl.SSLContext:
    """Any authority in the file is an anchor. Without a file, the system's are."""
    context = ssl.create_default_context(cafile=ca_file)
    # The strict checks, which Python 3.13 turns on, fail older EKS and MicroK8s authorities.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
