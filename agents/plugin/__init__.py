"""The device plugin of `share` mode: a holder that faces the kubelet, and the agent behind it."""
