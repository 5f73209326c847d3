"""What one reader may be told, and what stands for the rest. See docs/security.md."""

from dataclasses import dataclass

ANOTHER_TEAM = "another team"
ANOTHERS_POD = f"{ANOTHER_TEAM}'s pod"
ANOTHERS_JOB = f"{ANOTHER_TEAM}'s job"


@dataclass(frozen=True)
class Sight:
    """The namespaces in which a reader may list pods. A `key` is `namespace/name`."""

    namespaces: frozenset[str] | None
    """None is all of them, with those that no longer exist."""

    @property
    def everything(self) -> bool:
        return self.namespaces is None

    def sees(self, key: str) -> bool:
        """Of a namespace, or of the key of something in one."""
        return self.namespaces is None or key.partition("/")[0] in self.namespaces

    def pod(self, key: str) -> str:
        return key if self.sees(key) else ANOTHERS_POD

    def job(self, key: str) -> str:
        return key if self.sees(key) else ANOTHERS_JOB

    def name(self, name: str, key: str) -> str:
        """The name of the team, or of the person, whose work this is."""
        return name if self.sees(key) else ANOTHER_TEAM


EVERYTHING = Sight(None)
