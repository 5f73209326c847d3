"""Reading Kubernetes' timestamps, for code that may not import a clock."""

from functools import lru_cache


@lru_cache(maxsize=4096)
def seconds(timestamp: str) -> float:
    """Since 1970. The API server writes whole seconds, in UTC."""
    import numpy as np  # Every command imports this module, and most never call it.

    try:
        return float(np.datetime64(timestamp[:19], "s").astype(np.int64))
    except ValueError:  # The API server lets none through. Such a thing counts as new.
        return np.inf
