"""Prints one checked remedy legibly, and the totals of many."""

from collections import Counter, defaultdict

from benchmarks.judge.remedies.check import Result
from benchmarks.judge.show import some, story


def account(result: Result) -> str:
    answer, trial = result.answer, result.trial
    lines = [f"Why does {result.pod} wait?" if result.pod else "No pod waits."]
    cordoned = [*trial.cordoned_nodes, *(f"card {i} of {n}" for n, i in trial.cordoned_cards)]
    lines += [f"  ({what} has been cordoned from the start)" for what in cordoned]
    said = (answer.get("summary"), answer.get("cause"), *answer.get("quota", ()))
    lines += [f"  {text}" for text in said if text]
    for number, remedy in enumerate(answer.get("remedies", ()), 1):
        steps = "; ".join(step["text"] for step in remedy["steps"])
        stops = ", ".join(remedy.get("stops", ())) or "nobody else"
        lines.append(f"  {number}. {steps} (node: {remedy['node'] or 'any'}; it stops {stops})")
    return story(result.outcome, {result.asked_after: lines}, result.findings)


class Tally:
    def __init__(self) -> None:
        self.cases = self.asked = self.followed = 0
        self.steps = Counter[str]()
        """How many first remedies have a step of each kind."""
        self.notes = Counter[str]()
        self.silent = defaultdict[str, list[str]](list)
        self.failed = defaultdict[str, list[str]](list)
        """Both have seeds, by cause."""

    def add(self, seed: int, result: Result) -> None:
        self.cases += 1
        self.asked += bool(result.pod)
        self.followed += bool(result.remedy)
        kinds = sorted({step["kind"] for step in result.remedy.get("steps", ())})
        self.steps.update(kinds)
        self.notes.update(result.notes)
        if result.findings:
            self.failed[f"{result.findings[0].kind} ({' + '.join(kinds)})"].append(str(seed))
        elif result.pod and not result.remedy:
            cut = ", and the search ran out of time" * result.answer["cut_short"]
            self.silent[result.answer["state"] + cut].append(str(seed))

    def totals(self) -> str:
        failures = sum(map(len, self.failed.values()))
        return "\n".join(
            [
                f"In {self.asked} of {self.cases} cases a pod waited, and {self.followed} of these "
                "got a remedy. So many first remedies had the step:",
                *(f"{count:7}  {kind}" for kind, count in self.steps.most_common()),
                "Of these remedies:",
                *(f"{count:7}  {note}" for note, count in self.notes.most_common()),
                "Pods that got no remedy, by the answer's state:",
                *_by_cause(self.silent),
                f"{failures} failed:" if failures else "None failed.",
                *_by_cause(self.failed),
            ]
        )


def _by_cause(seeds: dict[str, list[str]]) -> list[str]:
    ordered = sorted(seeds.items(), key=lambda item: -len(item[1]))
    return [f"{len(some_seeds):7}  {cause}: {some(some_seeds)}" for cause, some_seeds in ordered]
