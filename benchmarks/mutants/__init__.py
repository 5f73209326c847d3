"""Plants faults in the scheduler, one at a time, and counts those that the fast tests catch."""
