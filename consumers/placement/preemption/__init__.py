"""Whom to evict for a pod, and the room that is kept for it meanwhile."""
