"""What one reader may be told, and what stands for the rest. See docs/security.md."""

import re
from collections.abc import Iterable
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

    def text(self, text: str, keys: Iterable[str], instead: str = ANOTHERS_POD) -> str:
        """A finished sentence, given the keys of all the pods and gangs that it names."""
        hidden = sorted((key for key in keys if key and not self.sees(key)), key=len, reverse=True)
        names = "|".join(map(re.escape, hidden))
        whole = rf"(?:the (?:gang|pod) )?(?<![\w.-])(?:{names})(?![\w-])"
        return re.sub(whole, instead, text) if hidden else text

    def only(self, namespaces: Iterable[str]) -> "Sight":
        """Of those that a question names, if it names any."""
        named = frozenset(namespaces)
        return Sight(frozenset(filter(self.sees, named))) if named else self


EVERYTHING = Sight(None)
