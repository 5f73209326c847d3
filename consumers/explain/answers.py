"""What `/v1/why` and `/v1/queue` return. A public format: see docs/api.md.

The command reads it, so it imports nothing of the server.
"""

from msgspec import Struct, field

from pipeline.request import Ask


class Obstacle(Struct, frozen=True, omit_defaults=True):
    reason: str
    """The fixed phrase, as in the pod's events."""
    text: str
    short: int | None = None
    unit: str | None = None
    container: str | None = None
    pods: tuple[str, ...] = ()
    """Those that its text names."""


class Step(Struct, frozen=True, omit_defaults=True):
    kind: str
    """With `value`: `ask-less`, `resource`, `outrank`, `add-members`, `shrink-gang` or
    `max-unavailable`. With `pod`: `wait` or `remove`.
    With `node` and `gpu`: `uncordon`, `repair` or `end-use`. With `node`:
    `uncordon-node`, `ready-node`, `start-agent`, `start-plugin`, `restore-bus` or `pod-limit`.
    With `new`, unless `old` is only to be dropped: `select`, `model` or `tolerate`. With the object
    in `old`, its key in `resource` and the amount in `new`: `raise-quota` or `raise-guarantee`.
    Others: `any-card`, `unmark`, `ungate`, `opt-in`, `scheduler`, `volume`, `port`,
    `pod-affinity` or `spread`."""
    text: str
    gpu: int | None = None
    pod: str | None = None
    container: str | None = None
    resource: str | None = None
    value: int | None = None
    """What to ask for instead, or the priority to exceed."""
    old: str | None = None
    new: str | None = None
    """The label, model or taint to write instead of `old`."""
    node: str | None = None
    replaced: bool = False
    """The pod to remove has a controller, which has to be scaled down or suspended."""


class Remedy(Struct, frozen=True):
    """Steps after which the scheduler started the pod, and its gang, on a copy of the cluster."""

    node: str
    """Where the pod then ran."""
    steps: list[Step]
    stops: list[str] = []
    """The other running pods that were then evicted, as `namespace/name`."""
    stopped_cards: float = 0
    """What those pods and the removed ones have, in cards."""


class CardVerdict(Struct, kw_only=True):
    index: int
    uuid: str
    model: str
    free_mib: int
    obstacles: list[Obstacle]


class NodeVerdict(Struct, kw_only=True):
    name: str
    reason: str
    obstacles: list[Obstacle]
    """Those of the node itself."""
    gpus: list[CardVerdict]


class Diagnosis(Struct, kw_only=True):
    cause: str | None = None
    """What to look at first, as a clause."""
    fitting_nodes: int = 0
    fits_on: list[str] = []
    """Some of them."""
    nodes: list[NodeVerdict] = []
    """If none fits: the nearest, in order."""
    other_nodes: dict[str, int] = {}
    """How many of the rest give each reason."""
    remedies: list[Remedy] = []
    """The smallest change first. Any one of them is enough."""
    cut_short: bool = False
    """The search for remedies ran out of time."""


class HeldRoom(Struct, kw_only=True):
    node: str
    gpus: list[int]
    """Empty on an `observe` node, where the kubelet picks them."""
    idle_gpus: int
    """How many of the cards that are held have no pod."""


class Start(Struct, frozen=True, kw_only=True):
    """When a job will start, in seconds from now. The range is meant to hold four times in five."""

    earliest_seconds: int
    likely_seconds: int
    latest_seconds: int | None
    """None if it may wait for pods of whose end nothing is known."""
    basis: str
    """`history`; `deadlines` if it rests on declared deadlines alone; or `turn` if the job has its
    room, or others are stopping for it. The last two give only a latest time."""


class QueueItem(Struct, kw_only=True):
    position: int | None
    """A forecast, as teams and people take turns. It is None for what holds up nobody, since
    room is not all that it lacks."""
    namespace: str
    name: str
    kind: str
    """`pod` or `gang`."""
    priority: int
    pods: int
    gpus: int
    """The cards of which it wants all or a part."""
    waited_seconds: int | None
    state: str
    """`placing` if it has its room, `preempting` while others stop for it, and `waiting` if it
    lacks room. A gang is `paused` after a failed try, and `incomplete` without its members,
    PodGroup or size. `stopped` is for what room would not help."""
    reason: str
    held: list[HeldRoom] = []
    team: str = ""
    """The name of its Team or Queue, its elastic quota's `namespace/name`, or its namespace."""
    user: str = ""
    """Empty if the person is not known."""
    start: Start | None = None
    """None is unknown: there is nothing to go on, or room is not what the job lacks."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class GangState(Struct, kw_only=True):
    name: str
    size: int
    bound: int
    waiting: int
    lacking: dict[str, int]
    """By Volcano's task; "" is any member."""
    not_ready: list[str]
    """Members that exist, but are gated, or have no GPU and are not bound yet."""


class Turn(Struct, kw_only=True):
    """One pod's place in the queue."""

    item: QueueItem
    ahead: int
    first_ahead: list[str]
    held_for: dict[str, list[str]]
    """The nodes on which room is held for those ahead, by whom it is for."""
    gang: GangState | None
    domain: str | None = None
    """Of a job that requires one: which came nearest, and by how much it missed."""
    order: list[str] = []
    """Whose turn it is and why, in sentences."""


class Answer(Diagnosis, kw_only=True):
    pod: str
    state: str
    """`waiting`, `fits`, `other-scheduler`, `left-out`, `gated`, `invalid`, `no-gpu`,
    `other-device` for an accelerator or a claim that gpubus does not hand out,
    `preempting`, `over-quota`, `gang-incomplete`, `gang-waiting`, `placing`, `binding`, `bound`,
    `terminating` or `ended`."""
    summary: str
    node: str | None = None
    asks: tuple[Ask, ...] = ()
    scheduler_says: str | None = None
    queue: Turn | None = None
    quota: list[str] = field(default_factory=list)
    """How its quotas stand, in sentences."""
    in_the_way: list[str] = field(default_factory=list)
    """In sentences, the pods that it may not evict yet, and those that are stuck in Terminating."""
    notes: list[str] = field(default_factory=list)
    """In sentences, the members that another scheduler keeps, the markers that are ignored, and
    the pools that an autoscaler is asked for or that were given up."""
