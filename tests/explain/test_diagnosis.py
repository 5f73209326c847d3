"""What stands in a pod's way, and that each suggested change really places it."""

import copy
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from consumers.explain import advice
from consumers.explain.fixes import rule_steps
from consumers.explain.obstacles import describe_links
from consumers.explain.rehearsal import Rehearsal
from consumers.placement.trial import finish
from gpubus.inputs.mig_tables import H100
from pipeline.cordon import CORDON_PREFIX
from pipeline.kube.objects import Node
from pipeline.kube.selectors import NodeRules
from pipeline.mig import MigInstance
from tests.support.manifests import container, decoded, pod
from tests.support.matrices import MACHINES
from tests.support.usage import sample
from tests.support.world import World, card, kube_node

SLICED = card(81559, "H100", reserved_mib=480, mig=True, mig_profiles=H100)
STOPPING = {"deletionTimestamp": "2030-01-01T00:00:00Z"}
MEMORY = "nvidia.com/gpumem"


def mig(profile, count=1):
    return {f"nvidia.com/mig-{profile}": count}


def diagnose(world, manifest, nearest=3, traits=None, may_go_on=lambda: True):
    for name, node in (traits or {}).items():
        world.view.node_seen(replace(node, status=kube_node(name).status))
    manifest = decoded(manifest | {"spec": manifest["spec"] | {"schedulerName": "gpubus"}})
    stage = Rehearsal(*finish(world.scheduler.fork()), manifest.metadata.uid)
    stage.may_go_on = may_go_on
    return advice.diagnose(stage, manifest, nearest, [])


def node_with(cards, *tenants, **options):
    world = World()
    world.add_node("a", *cards, **options)
    for number, limits in enumerate(tenants):
        assert not isinstance(world.schedule(pod(f"t{number}", **limits)), set)
    return world


def said(node):
    return [o.text for o in node.obstacles], [[o.text for o in gpu.obstacles] for gpu in node.gpus]


def test_a_plugins_devices_are_counted_and_its_cards_not_blamed():
    world = node_with([SLICED], mode="observe")
    world.agents["a"].offered = ["MIG-0"]
    world.tick(world.agents["a"].pod_resources())
    (node,) = diagnose(world, pod(gpu=2)).nodes
    assert said(node) == (["its device plugin has 1 device(s) free, not 2"], [])


def test_a_mode_that_rules_out_mig_is_named():
    manifest = pod(mem=100, annotations={"nvidia.com/vgpu-mode": "hami-core"})
    (node,) = diagnose(node_with([SLICED]), manifest).nodes
    assert said(node) == ([], [["in MIG mode, which the pod's nvidia.com/vgpu-mode rules out"]])


def test_links_and_numa_nodes_are_named():
    world = node_with([card(100, links=each) for each in MACHINES["DGX-1"]], {"gpu": 3})
    assert describe_links(world.view.node("a"), world.view.ledger.get("uid-t0").assignment) == (
        " Its GPUs 0, 2, 3 are joined by NV2 (2 pair(s)) and NV1 (1 pair(s))."
    )
    found = diagnose(world, pod(gpu=5, annotations={"nvidia.com/numa-bind": "true"}))
    assert said(found.nodes[0])[0] == [
        "numa-bind wants 5 GPUs on one NUMA node, and those with room are 1 on node 0; "
        "4, 5, 6, 7 on node 1"
    ]
    assert [[step.value for step in remedy.steps] for remedy in found.remedies] == [[4]]


def steps(found):
    return [[step.text for step in remedy.steps] for remedy in found.remedies]


def cordon(world, name, *indexes, **options):
    manifest = kube_node(name, **options)
    manifest.metadata.annotations = {f"{CORDON_PREFIX}{name}-{i}": "fan" for i in indexes}
    world.view.node_seen(manifest)


BUSY = (MigInstance(profile="1g.10gb", start=0, uuid="m", in_use=True),)
# fmt: off
CASES = {
    "memory": ([100], [{"mem": 70}], {"mem": 50}, [["20 MiB short"]], [[f"ask for 20 MiB less ({MEMORY}: 30)"], ["remove default/t0"]]),
    "only the pod that is in the way goes": ([100], [{"mem": 5}, {"mem": 90}], {"mem": 80}, [["75 MiB short"]], [["remove default/t1"]]),
    "memory and cores together": ([100], [{"mem": 70, "cores": 80}], {"mem": 50, "cores": 30}, [["20 MiB short", "10% of the cores short"]], [["remove default/t0"], [f"ask for 20 MiB less ({MEMORY}: 30)", "ask for 10% less of the cores (nvidia.com/gpucores: 20)"]]),
    "a card that is too small": ([100], [], {"mem": 130}, [["30 MiB too small"]], [[f"ask for 30 MiB less ({MEMORY}: 100)"]]),
    "far too small": ([100], [], {"mem": 900}, [["800 MiB too small"]], []),
    "a whole card": ([100], [{"mem": 40}], {"gpu": 1}, [["not empty: 1 share(s)"]], [["ask for a share, not a whole card (nvidia.com/gpumem-percentage: 60)"], ["remove default/t0"]]),
    "a card held whole": ([100], [{"gpu": 1}], {"mem": 1}, [["taken whole"]], [["remove default/t0"]]),
    "health": ([card(100, fault="Xid 79")], [], {"mem": 1}, [["unhealthy: Xid 79"]], [["repair GPU 0 of a (Xid 79)"]]),
    "model": ([100], [], {"mem": 1, "annotations": {"nvidia.com/use-gputype": "A10"}}, [["not the requested model"]], [["drop its model and UUID annotations"]]),
    "a MIG position": ([SLICED], [mig("3g.40gb")], mig("7g.80gb"), [["no position for 7g.80gb beside 3g.40gb@4"]], [["ask for a smaller profile (nvidia.com/mig-4g.40gb: 1)"], ["remove default/t0"]]),
    "a process on an unbooked instance": ([SLICED | {"mig_instances": BUSY}], [], {"mem": 80000}, [["no position for 7g.80gb beside 1g.10gb@0, with 1g.10gb@0 in unbooked use"]], [[f"ask for 39552 MiB less ({MEMORY}: 40448)"], ["end the unbooked use of GPU 0 of a"]]),
}
# fmt: on


@pytest.mark.parametrize(
    ("cards", "tenants", "limits", "obstacles", "remedies"), CASES.values(), ids=list(CASES)
)
def test_what_is_in_the_way_and_what_would_help(cards, tenants, limits, obstacles, remedies):
    found = diagnose(node_with(cards, *tenants), pod(**limits))
    assert (said(found.nodes[0]), steps(found)) == (([], obstacles), remedies)


def test_slots_and_a_pod_that_is_stopping_anyway():
    world = node_with([100], {"mem": 1}, {"mem": 1}, slots=2)
    world.update("t1", metadata=STOPPING)
    found = diagnose(world, pod(mem=1))
    assert said(found.nodes[0]) == ([], [["all 2 slot(s) are taken"]])
    assert steps(found) == [["wait for default/t1 to stop"]]


def test_a_cordon_does_not_hide_unbooked_use():
    world = node_with([1000])
    cordon(world, "a", 0)
    sample(world, foreign=900)
    found = diagnose(world, pod(mem=800))
    texts = ["cordoned: fan", "700 MiB short, with 900 MiB in unbooked use"]
    assert said(found.nodes[0]) == ([], [texts])
    assert steps(found) == [
        ["end the 900 MiB of unbooked use of GPU 0 of a", "run `gpubus uncordon a --gpu 0`"]
    ]


def test_a_silent_agent_and_a_lost_bus():
    silent, blind = node_with([100]), node_with([100])
    silent.wait(10)
    blind.wait(310, current=frozenset())
    assert steps(diagnose(silent, pod(mem=1))) == [["bring the agent of a back"]]
    assert steps(diagnose(blind, pod(mem=1))) == [["bring Kafka back"]]


def test_what_no_single_card_shows():
    world = node_with([100], host={"cpu": "2", "memory": "1Gi"})
    assert said(diagnose(world, pod("a", gpu=3)).nodes[0]) == (["has 1 GPU(s), not 3"], [[]])
    pair = diagnose(world, pod("b", container("x", mem=60), container("y", mem=50)))
    assert said(pair.nodes[0]) == (["the pod's containers do not fit on the GPUs together"], [[]])
    assert steps(pair) == [[f"ask for 10 MiB less in container x ({MEMORY}: 50)"]]
    hungry = pod("c", mem=1)
    hungry["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "3"}
    found = diagnose(world, hungry)
    assert said(found.nodes[0]) == (["1000m of CPU short"], [[]])
    assert steps(found) == [["request 1000m less cpu: 2000m in all"]]


def test_every_rule_of_the_scheduler_is_named():
    taints = [
        {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"},
        {"key": "team", "value": "ml", "effect": "NoSchedule"},
        {"key": "borne", "effect": "NoExecute"},
        {"key": "soft", "effect": "PreferNoSchedule"},
    ]
    manifest = {"metadata": {"name": "a"}, "spec": {"unschedulable": True, "taints": taints}}
    rules = {"nodeSelector": {"pool": "x"}, "tolerations": [{"key": "borne"}]}
    found = rule_steps(msgspec.convert(rules, NodeRules), msgspec.convert(manifest, Node))
    assert [step.text for step in found] == [
        "run `kubectl uncordon a`",
        "tolerate the taint team=ml:NoSchedule",
        "drop pool=x from its node selector or affinity",
    ]


def test_the_nearest_are_shown_and_the_rest_counted():
    world = World()
    for number in range(40):
        world.add_node(f"n{number}", 1000)
        world.offer(pod(f"t{number}", mem=900 - 10 * number))
        world.bind(f"t{number}", f"n{number}")
    world.add_node("tiny", 799)
    found = diagnose(world, pod(mem=800), nearest=2, traits={"cpu": kube_node("cpu")})
    assert [node.name for node in found.nodes] == ["n39", "n38"]
    assert found.other_nodes == {
        "not enough free GPU memory": 38,
        "GPU memory is smaller than the request": 1,
        "no GPU agent has reported": 1,
    }
    assert [(r.node, r.steps[0].text) for r in found.remedies] == [
        ("tiny", f"ask for 1 MiB less ({MEMORY}: 799)"),
        ("n39", "remove default/t39"),
    ]
    with mock.patch.object(advice.Diagnoser, "_find", side_effect=AssertionError):
        hurried = diagnose(world, pod(mem=800), nearest=2, may_go_on=lambda: False)
    assert (hurried.cut_short, hurried.remedies, hurried.nodes) == (True, [], found.nodes)


CARDS = st.sampled_from([card(100)] * 4 + [card(150, "A10"), card(100, fault="Xid 79"), SLICED])
NODES = st.fixed_dictionaries(
    {
        "cards": st.lists(CARDS, min_size=1, max_size=3),
        "mode": st.sampled_from(["share"] * 4 + ["observe"]),
        "slots": st.sampled_from([2, 48]),
        "cordons": st.sets(st.integers(0, 2), max_size=1),
        "foreign": st.sampled_from([0, 0, 70]),
        "ready": st.sampled_from([True] * 5 + [False]),
    }
)
SHARES = st.builds(
    lambda count, size, cores: {"gpu": count} | size | cores,
    st.sampled_from([1, 1, 2]),
    st.sampled_from([{}, {"mem": 45}, {"mem": 60}, {"mem": 120}, {"percent": 70}]),
    st.sampled_from([{}, {}, {"cores": 60}]),
)
LIMITS = (
    SHARES | SHARES | st.builds(mig, st.sampled_from(["2g.20gb", "4g.40gb"]), st.integers(1, 2))
)
TENANTS = st.lists(st.tuples(LIMITS, st.booleans()), min_size=4, max_size=10)
ANNOTATIONS = st.sampled_from([{}, {}, {"nvidia.com/use-gputype": "A10"}])


def carried_out(nodes, tenants, manifest, remedy_steps):
    """Build the cluster afresh, make the changes as an operator would, and offer the pod."""
    world, manifest = World(policy="binpack"), copy.deepcopy(manifest)
    for name, node in nodes.items():
        world.add_node(name, *node["cards"], mode=node["mode"], slots=node["slots"])
    for number, (limits, stopping) in enumerate(tenants):
        if isinstance(world.schedule(pod(f"t{number}", **limits)), set):
            world.end(f"t{number}")  # Or it would be ahead in the queue.
        elif stopping:
            world.update(f"t{number}", metadata=STOPPING)
    where, changes = remedy_steps
    for name, node in nodes.items():
        done = {(step.kind, step.gpu) for step in changes if name == where}
        kept = (index for index in node["cordons"] if ("uncordon", index) not in done)
        cordon(world, name, *kept, ready=node["ready"] or ("ready-node", None) in done)
        agent = world.agents[name]
        for index in (gpu for kind, gpu in done if kind == "repair"):
            agent.cards[index] = agent.cards[index] | {"fault": None}
        world.tick(*agent.everything(world.wall_ms))
        if name == "a" and ("end-use", 0) not in done:
            sample(world, foreign=node["foreign"])
    for step in changes:
        if step.kind in ("remove", "wait"):
            world.view.pod_gone(f"uid-{step.pod.partition('/')[2]}")
        elif step.kind == "any-card":
            manifest["metadata"]["annotations"] = {}
        elif step.kind == "ask-less":
            (asking,) = (c for c in manifest["spec"]["containers"] if c["name"] == step.container)
            limits = asking["resources"]["limits"]
            if "/mig-" in step.resource:
                limits.clear()
            limits[step.resource] = str(step.value)
    return world, manifest


@settings(max_examples=120)
@given(
    st.dictionaries(st.sampled_from("ab"), NODES, min_size=1),
    TENANTS,
    st.lists(LIMITS, min_size=1, max_size=2),
    ANNOTATIONS,
)
def test_each_remedy_places_the_pod_and_needs_every_step(nodes, tenants, asks, annotations):
    containers = (container(f"c{number}", **limits) for number, limits in enumerate(asks))
    manifest = pod("p", *containers, annotations=annotations)

    def passed(node, changes):
        world, changed = carried_out(nodes, tenants, manifest, (node, changes))
        return world.filter(changed).passed

    world, _ = carried_out(nodes, tenants, manifest, (None, ()))
    found, verdict = diagnose(world, manifest), world.filter(manifest)
    assert found.fits_on == sorted(verdict.passed)
    for node in found.nodes:
        assert node.reason == verdict.refused[node.name]
        assert node.obstacles or any(gpu.obstacles for gpu in node.gpus)
    for remedy in found.remedies:
        assert remedy.node in passed(remedy.node, remedy.steps)
        for step in remedy.steps if len(remedy.steps) > 1 else ():
            rest = [other for other in remedy.steps if other is not step]
            assert remedy.node not in passed(remedy.node, rest)
