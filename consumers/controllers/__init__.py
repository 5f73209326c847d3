"""The leader's loops, which act on the cluster."""
