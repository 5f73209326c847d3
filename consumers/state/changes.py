"""What has been touched in the view, for those who keep a copy of it."""


class Changes:
    """A touch need not have changed anything. Its reader must take them often, or let go."""

    __slots__ = ("gangs", "nodes", "pods", "sampled")

    def __init__(self) -> None:
        self.nodes: set[str] = set()
        self.sampled: set[str] = set()
        """Nodes with a new record that makes no difference to placement, such as most usage."""
        self.pods: set[str] = set()
        """By UID."""
        self.gangs: set[str] = set()

    def take(self) -> "Changes":
        taken = Changes()
        taken.nodes, self.nodes = self.nodes, taken.nodes
        taken.sampled, self.sampled = self.sampled, taken.sampled
        taken.pods, self.pods = self.pods, taken.pods
        taken.gangs, self.gangs = self.gangs, taken.gangs
        return taken
