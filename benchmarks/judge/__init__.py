"""Checks the scheduler by brute force on small generated clusters. See docs/judge.md."""
