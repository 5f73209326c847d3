"""The agent's routine failures."""

from pipeline.errors import GpubusError


class ReadError(GpubusError):
    """The driver or the kubelet gave no usable answer. Trying again later may work."""


class HandoverError(GpubusError):
    """A container must not get its GPU. The kubelet shows the message to the pod's owner."""


class RefusedError(HandoverError):
    """Waiting will not help, so the server evicts the pod unless it has been running."""
