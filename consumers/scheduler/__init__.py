"""Who starts, who waits and who is evicted. `scheduler.py` has the main flow."""
