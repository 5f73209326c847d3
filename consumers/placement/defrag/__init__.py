"""Moving pods, so that scattered room comes together. See docs/reclaim.md."""
