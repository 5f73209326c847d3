"""The yardstick for waits: the oldest pod that fits goes next, and no room is ever held for one.

It shares no code with gpubus's queue or placement, and knows only whole cards.
"""

import heapq
from collections import deque
from collections.abc import Sequence
from math import inf

from gpubus.inputs.jobs import TraceJob
from gpubus.replay.timeline import History, JobRun


def play_oldest_first(jobs: Sequence[TraceJob], nodes: int, width: int) -> list[History]:
    """Best fit. A gang's pods are placed singly, and hold their cards until all have theirs."""
    histories = [History(job) for job in jobs]
    sizes = [round(job.gpus / job.pods) for job in jobs]
    free = [width] * nodes
    waiting: dict[int, deque[int]] = {size: deque() for size in sizes}
    homes: dict[int, list[int]] = {}
    ends: list[tuple[float, int]] = []
    come = 0
    while ends or come < len(jobs):
        now = min(ends[0][0] if ends else inf, jobs[come].submit_s if come < len(jobs) else inf)
        while ends and ends[0][0] <= now:
            _, number = heapq.heappop(ends)
            histories[number].ended = True
            for node in homes.pop(number):
                free[node] += sizes[number]
        while come < len(jobs) and jobs[come].submit_s <= now:
            waiting[sizes[come]].extend([come] * jobs[come].pods)
            come += 1
        while firsts := [line[0] for size, line in waiting.items() if line and size <= max(free)]:
            size = sizes[number := min(firsts)]
            waiting[size].popleft()
            node = free.index(min(left for left in set(free) if left >= size))
            free[node] -= size
            homes.setdefault(number, []).append(node)
            if len(homes[number]) == jobs[number].pods:
                length_s = jobs[number].duration_s
                histories[number].runs.append(JobRun((), now, now, now + length_s, length_s))
                heapq.heappush(ends, (now + length_s, number))
    return histories
