"""Plan, why and filter give one verdict for any pod and cluster, with or without a queue."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from consumers.explain.diagnosis import Diagnoser
from consumers.explain.planner import Candidate, Planner
from consumers.placement.policy import Binpack
from consumers.state.snapshot import ClusterSnapshot
from gpubus.inputs.mig_tables import H100
from pipeline.kube.objects import Taint
from tests.support.manifests import waiter
from tests.support.world import World, card, kube_node

CARDS = [16384, 24576, card(81559, "H100", mig=True, mig_profiles=H100), card(16384, fault="Xid")]
NODE = st.fixed_dictionaries(
    {
        "cards": st.lists(st.sampled_from(CARDS), min_size=1, max_size=3),
        "mode": st.sampled_from(["share", "share", "observe"]),
        "slots": st.sampled_from([1, 48]),
        "cpu": st.sampled_from([4, 16]),
        "units": st.sampled_from([None, None, 2]),
        "tainted": st.sampled_from([False, False, True]),
    }
)
ASKS = [{"gpu": 1}, {"gpu": 2}, {"mem": 9000}, {"mem": 20000}, {"gpushare": 4}, {"mem": 100, "cores": 60}, {"nvidia.com/mig-3g.40gb": 1}]  # fmt: skip
POD = st.builds(
    lambda asks, **more: asks | more,
    st.sampled_from(ASKS),
    cpu=st.sampled_from([0, 3, 10]),
    priority=st.sampled_from([0, 5]),
    on=st.sampled_from([None, None, None, "a"]),
)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from("abc"), NODE, min_size=1), st.lists(POD, max_size=6), POD)
def test_one_verdict(nodes, earlier, asked):
    world, traits = World(policy="binpack"), {}
    for name, node in nodes.items():
        world.add_node(name, *node["cards"], mode=node["mode"], slots=node["slots"])
        units = {"aliyun.com/gpu-mem": node["units"]} if node["units"] else {}
        traits[name] = kube_node(name, host={"cpu": node["cpu"]} | units)
        traits[name].metadata.labels = {"kubernetes.io/hostname": name}
        traits[name].spec.taints = (Taint("x", "", "NoSchedule"),) * node["tainted"]
        world.view.node_seen(traits[name])
    used = Counter()

    def offered(name, options):
        """kube-scheduler's own filters, written apart from ours."""
        return [
            key
            for key, node in nodes.items()
            if not node["tainted"]
            and options["on"] in (None, key)
            and used[key] + options["cpu"] <= node["cpu"]
        ]

    for number, options in enumerate(earlier):
        names = offered(name := f"t{number}", options)
        if names and (passed := world.filter(waiter(name, **options), names).passed):
            assert not isinstance(world.bind(name, passed[0]), str)
            used[passed[0]] += options["cpu"]
    assert world.due() == []
    manifest = waiter("p", **asked)
    pod = world.offer(manifest)
    dispatcher = world.scheduler.allocator
    held = dispatcher.ranking.against(dispatcher.queue.job_of(pod), world.now)()
    why = Diagnoser(world.scheduler, pod).diagnose(3)
    planner = Planner(ClusterSnapshot.of(world.view), traits, Binpack(), held=lambda _: sum(held.values(), []))  # fmt: skip  # noqa: RUF017
    (planned,) = planner.plan([Candidate(pod)], []).pods
    verdict = world.placer.filter(pod, offered("p", asked), now=world.now)

    assert why.fits_on == sorted(verdict.passed)
    assert planned.node in (verdict.passed or [None])
    if planned.node:
        assert world.bind("p", planned.node).containers == planned.containers
    else:
        reasons = {node.name: node.reason for node in why.nodes}
        assert verdict.refused.items() <= reasons.items()
        assert planned.reasons == Counter(reasons.values()) + Counter(why.other_nodes)
