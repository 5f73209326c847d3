"""Follows the first remedy that `why` gives, and requires that the pod starts."""
