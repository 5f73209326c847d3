"""The webhook's decision, as a pure function."""

import copy

import pytest

from pipeline.errors import UsageError
from pipeline.events import MalformedError
from pipeline.manifests import read_request
from pipeline.routing import RoutingSettings, review
from tests.support.manifests import container, decoded, pod

ALL = RoutingSettings()
OPT_IN = RoutingSettings(routing="opt-in")
LEAVE = RoutingSettings(leave_schedulers=("volcano",))
MAPPED = RoutingSettings(
    resource_map={
        "example.com/cards": "nvidia.com/gpu",
        "example.com/vmem": "nvidia.com/gpumem",
        "example.com/rank": "nvidia.com/priority",
    }
)
ENABLED, IGNORE = {"gpubus.io/webhook": "enabled"}, {"gpubus.io/webhook": "ignore"}
HAMI_IGNORE = {"hami.io/webhook": "ignore"}
VOLCANO, OURS = {"schedulerName": "volcano"}, {"schedulerName": "gpubus"}
MIG, HALF = "nvidia.com/mig-1g.10gb", {"gpu-fraction": "0.5"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def labelled(manifest, labels):
    manifest["metadata"]["labels"] = labels
    return manifest


def with_env(made, value, name="NVIDIA_VISIBLE_DEVICES"):
    variable = {"valueFrom": value} if isinstance(value, dict) else {"value": value}
    return made | {"env": [{"name": name} | variable, {"name": "OTHER", "value": "1"}]}


# The settings, the namespace's labels and the pod. tests/e2e/test_routing.py has an API server agree.
WHOSE = {
    "no GPU": (ALL, {}, pod(), "untouched"),
    "a network card": (ALL, {}, pod(**{"nvidia.com/hostdev": 1}), "untouched"),
    "a note about memory": (ALL, {}, pod(annotations={"gpu-memory": "a lot"}), "untouched"),
    "all takes any GPU pod": (ALL, {}, pod(gpu=1), "routed"),
    "and KAI's fractions": (ALL, {}, pod(annotations=HALF), "routed"),
    "and KAI's sizes": (ALL, {}, pod(annotations={"gpu-memory": "2000"}), "routed"),
    "and Volcano's pods": (ALL, {}, pod(gpu=1, spec=VOLCANO), "routed"),
    "a pod opts out": (ALL, ENABLED, labelled(pod(gpu=1), IGNORE), "left-out"),
    "in HAMi's way": (ALL, {}, labelled(pod(mem=1), HAMI_IGNORE), "left-out"),
    "even if it names us": (ALL, {}, labelled(pod(gpu=1, spec=OURS), IGNORE), "left-out"),
    "a namespace opts out": (ALL, IGNORE, labelled(pod(gpu=1), ENABLED), "left-out"),
    "a namespace in HAMi's way": (ALL, HAMI_IGNORE, pod(gpu=1), "left-out"),
    "a left-out pod is never denied": (ALL, IGNORE, pod(mem=1, percent=1), "left-out"),
    "opt-in leaves a pod": (OPT_IN, {}, pod(gpu=1), "left-out"),
    "and KAI's": (OPT_IN, {}, pod(annotations=HALF), "left-out"),
    "a pod opts in": (OPT_IN, {}, labelled(pod(gpu=1), ENABLED), "routed"),
    "a namespace opts in": (OPT_IN, ENABLED, pod(gpu=1), "routed"),
    "a pod names us": (OPT_IN, {}, pod(gpu=1, spec=OURS), "routed"),
    "whole cards stay with Volcano": (LEAVE, ENABLED, pod(gpu=8, mem=0, spec=VOLCANO), "left-out"),
    "shares do not": (LEAVE, {}, pod(gpu=1, mem=1, spec=VOLCANO), "routed"),
    "an unmapped name": (ALL, {}, pod(**{"example.com/vmem": 1}), "untouched"),
    "a mapped name": (MAPPED, {}, pod(**{"example.com/vmem": 1}), "routed"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("settings", "labels", "manifest", "want"), WHOSE.values(), ids=list(WHOSE)
)
def test_whose_pod_it_is(settings, labels, manifest, want):
    before = copy.deepcopy(manifest)
    found = review(manifest, settings, namespace_labels=labels)
    assert (found.outcome, manifest) == (want, before)
    assert bool(found.reason) == (want == "left-out")
    assert ("affinity" in found.pod["spec"]) == (want == "left-out")
    again = review(found.pod, settings, namespace_labels=labels)
    assert again.patch == ()
    assert set(again.warnings) <= set(found.warnings)


def test_a_claim_that_books_no_card_is_left_alone():
    claims = {"resourceClaims": [{"name": "imex", "resourceClaimTemplateName": "compute-domain"}]}
    for limits, scheduler in (({}, None), ({"mem": 100}, "gpubus")):
        manifest = pod(spec=claims, **limits)
        manifest["spec"]["containers"][0]["resources"]["claims"] = [{"name": "imex"}]
        found = review(manifest)
        spec = found.pod["spec"]
        assert (spec.get("schedulerName"), found.warnings) == (scheduler, ())
        assert spec["resourceClaims"] == claims["resourceClaims"]
        assert spec["containers"][0]["resources"]["claims"] == [{"name": "imex"}]


def test_an_ignored_namespace_by_name():
    settings = RoutingSettings(ignored_namespaces=("default",))
    assert review(pod(gpu=1), settings).reason == "its namespace is ignored"


@pytest.mark.parametrize("resource", [MIG, "nvidia.com/gpu.shared"])
def test_what_nvidias_plugin_offers_stays_with_it_unless_the_pod_opts_in(resource):
    found = review(pod(**{resource: 1}), advertised={resource})
    assert (found.outcome, found.warnings) == ("left-out", ())
    assert found.pod["spec"]["containers"] == pod(**{resource: 1})["spec"]["containers"]
    assert review(pod(**{resource: 1}), advertised=()).outcome == "routed"
    assert (
        review(labelled(pod(**{resource: 1}), ENABLED), advertised={resource}).outcome == "routed"
    )


def test_a_left_out_pod_keeps_its_own_affinity_and_may_meet_either_condition():
    zone = {"key": "zone", "operator": "In", "values": ["a"]}
    named = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    own = {
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [zone]}, named, {}]}}
    }
    settings = RoutingSettings(routing="opt-in", share_node_selector="mode!=observe, gpu=true")
    found = review(pod(gpu=1, spec={"affinity": own}), settings)
    observes = {"key": "mode", "operator": "In", "values": ["observe"]}
    no_agent = {"key": "gpu", "operator": "NotIn", "values": ["true"]}
    assert found.pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] == [
        {"matchExpressions": [zone, observes]},
        {"matchExpressions": [zone, no_agent]},
        named | {"matchExpressions": [observes]},
        named | {"matchExpressions": [no_agent]},
        {},
    ]


@pytest.mark.parametrize("manifest", [pod(gpu=1, spec={"nodeName": "a"}), pod(gpu=1, gpushare=4)])
def test_a_pod_that_has_its_node_or_comes_by_gpushares_routes_is_not_fenced(manifest):
    assert review(manifest, namespace_labels=IGNORE).patch == ()


def test_a_pods_own_label_never_lets_it_reach_a_share_node_unchecked():
    spec = OURS | {"tolerations": [{"key": "gpubus.io/share", "operator": "Exists"}]}
    found = review(labelled(pod(gpu=1, gpushare=4, spec=spec), IGNORE))
    assert [each["path"] for each in found.patch] == ["/spec/affinity"]


def test_a_left_out_share_is_told_how_to_opt_in():
    (warning,) = review(pod(mem=100), OPT_IN).warnings
    assert "will not give it nvidia.com/gpumem" in warning
    assert "gpubus.io/webhook=enabled" in warning


# The pod, and then (cards, MiB on a card of 10,000, cores) and the start of each warning.
HONOURED = {
    "HAMi's other count": (pod(percent=100, **{"nvidia.com/vgpu": 2}), (2, 10000, 100), []),
    "mapped names": (pod(**{"example.com/cards": 2, "example.com/vmem": "3k"}), (2, 3000, 0), []),
    "a priority": (pod(gpu=1, **{"nvidia.com/priority": 0}), (1, 10000, 100), ["nvidia.com/priority was removed"]),
    "a mapped priority": (pod(gpu=1, **{"example.com/rank": 1}), (1, 10000, 100), ["example.com/rank was removed"]),
    "arena's compute": (pod(gpushare=2, **{"aliyun.com/gpu-core.percentage": 30}), (1, 2048, 30), []),
    "a time slice": (pod(**{"nvidia.com/gpu.shared": 1}), (1, 10000, 100), ["nvidia.com/gpu.shared is booked as"]),
    "KAI's fraction": (pod(annotations=HALF), (1, 5000, 0), []),
    "is rounded up": (pod(annotations={"gpu-fraction": ".125"}), (1, 1300, 0), []),
    "KAI's size and count": (pod(annotations={"gpu-memory": "2000", "gpu-fraction-num-devices": "2"}), (2, 2000, 0), []),
    "limits beat KAI's annotations": (pod(gpu=1, annotations=HALF), (1, 10000, 100), ["gpu-fraction and gpu-memory have no effect"]),
    "an annotation that is not read": (pod(mem=5, annotations={"nvidia.com/use-gputypes": "T4", "example.com/x": "y"}), (1, 5, 0), ["nvidia.com/use-gputypes has no effect"]),
    "a policy that is not": (pod(mem=5, annotations={"hami.io/gpu-scheduler-policy": "mutex,binpack"}), (1, 5, 0), ["hami.io/gpu-scheduler-policy: mutex has no effect"]),
    "two policies": (pod(mem=5, annotations={"hami.io/node-scheduler-policy": "spread,binpack"}), (1, 5, 0), ["hami.io/node-scheduler-policy: binpack has no effect"]),
    "a policy and links": (pod(mem=5, annotations={"hami.io/gpu-scheduler-policy": "topology-aware,spread"}), (1, 5, 0), []),
    "two equal counts": (pod(gpu=2, **{"nvidia.com/vgpu": 2}), (2, 10000, 100), ["container main: nvidia.com/vgpu and nvidia.com/gpu mean the same, so it gets 2"]),
    "two equal sizes": (pod(mem=5, **{"example.com/vmem": 5}), (1, 5, 0), []),
    "KAI's count without a size": (pod(mem=5, annotations={"gpu-fraction-num-devices": "2"}), (1, 5, 0), ["gpu-fraction-num-devices has no effect"]),
    "KAI's size with a unit": (pod(gpu=1, annotations={"gpu-memory": "4Gi"}), (1, 10000, 100), ["gpu-memory has no effect"]),
    "a note about memory": (pod(gpu=1, annotations={"gpu-memory": "a lot"}), (1, 10000, 100), []),
    "a resource that no node has": (pod(mem=5, **{"nvidia.com/vcores": 1}), (1, 5, 0), ["no node offers nvidia.com/vcores"]),
    "one that a node has": (pod(mem=5, **{"nvidia.com/hostdev": 1}), (1, 5, 0), []),
    "every device": (pod("p", with_env(container(mem=5), "all")), (1, 5, 0), ["NVIDIA_VISIBLE_DEVICES=all was removed"]),
}  # fmt: skip


@pytest.mark.parametrize(("manifest", "size", "warned"), HONOURED.values(), ids=list(HONOURED))
def test_a_request_is_honoured_or_warned_of(manifest, size, warned):
    found = review(manifest, MAPPED, advertised={"nvidia.com/hostdev"})
    (ask,) = read_request(decoded(found.pod)).asks
    assert (ask.count, ask.memory_on(10000), ask.cores, ask.counted) == (*size, True)
    assert [w[: len(start)] for w, start in zip(found.warnings, warned, strict=True)] == warned


@pytest.mark.parametrize("device", [MIG, "nvidia.com/gpu-10gb"])
@pytest.mark.parametrize("count", ["nvidia.com/gpu", "nvidia.com/vgpu", "example.com/cards"])
@pytest.mark.parametrize("cards", [1, 2])
def test_a_count_beside_an_instance_or_a_slice_is_warned_of_each_time(device, count, cards):
    both = container("both", **{device: 1, count: cards})
    first = review(pod("p", container(**{device: 1}), init=[both]), MAPPED)
    again = review(first.pod, MAPPED)
    (warning,) = first.warnings
    assert warning.startswith(f"container both gets {cards} of {device} and no whole card")
    assert (again.warnings, again.patch) == (first.warnings, ())


def test_the_webhooks_own_count_is_not_warned_of_until_somebody_changes_it():
    first = review(pod(**{MIG: 1}))
    assert first.warnings == review(first.pod).warnings == ()
    for amounts in first.pod["spec"]["containers"][0]["resources"].values():
        amounts["nvidia.com/gpu"] = "2"
    assert "no whole card" in review(first.pod).warnings[0]


def test_a_left_out_pod_with_limits_is_told_that_kais_share_is_not_given():
    (warning,) = review(pod(gpu=1, annotations=HALF), OPT_IN).warnings
    assert "will not give it its share" in warning


def test_kai_can_name_the_container():
    annotations = HALF | {"gpu-fraction-container-name": "i"}
    manifest = pod(init=[container("i")], annotations=annotations, spec=OURS)
    for each in (manifest, review(manifest).pod):
        assert [ask.container for ask in read_request(decoded(each)).asks] == ["i"]


@pytest.mark.parametrize("spec", [{"schedulerName": "kai-scheduler"}, OURS | {"nodeName": "a"}])
def test_kais_annotations_count_only_while_the_pod_waits_for_us(spec):
    assert read_request(decoded(pod(annotations=HALF, spec=spec))) is None


def test_only_the_booked_card_is_visible():
    manifest = pod("p", with_env(container(mem=1), "all"), with_env(container("side"), ""))
    main, side = review(manifest).pod["spec"]["containers"]
    assert main["env"] == [{"name": "OTHER", "value": "1"}]
    assert side["env"][0] == {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


SECRET = {"secretKeyRef": {"name": "a", "key": "b"}}
DENIED = {
    "a card of its own choice": (pod("p", with_env(container(mem=1), "0")), "sets NVIDIA_VISIBLE_DEVICES"),
    "a sidecar's devices from elsewhere": (pod("p", container(mem=1), with_env(container("s"), SECRET)), "container s sets"),
    "two counts": (pod(gpu=1, **{"nvidia.com/vgpu": 2}), "mean the same and differ"),
    "two computes": (pod(cores=1, **{"aliyun.com/gpu-core.percentage": 2}), "mean the same and differ"),
    "a fraction of more than a card": (pod(annotations={"gpu-fraction": "1.5"}), "between 0 and 1"),
    "a fraction of nothing": (pod(annotations={"gpu-fraction": "0.0"}), "between 0 and 1"),
    "both of KAI's sizes": (pod(annotations=HALF | {"gpu-memory": "1"}), "keep one"),
    "no such container": (pod(annotations=HALF | {"gpu-fraction-container-name": "x"}), "names no container"),
    "no such mode": (pod(gpu=1, annotations={"nvidia.com/vgpu-mode": "migg"}), "write mig, hami-core or mps"),
    "a mode against its profile": (pod(annotations={"nvidia.com/vgpu-mode": "mps"}, **{MIG: 1}), "rules out"),
    "an unheard-of profile": (pod(**{"nvidia.com/mig-1g.3gb": 1}), "nvidia.com/vgpu-mode: mig"),
    "gpushare in MiB": (pod(gpushare=16276), "--gpushare-unit MiB"),
}  # fmt: skip


@pytest.mark.parametrize(("manifest", "cure"), DENIED.values(), ids=list(DENIED))
def test_denied_with_the_cure(manifest, cure):
    found = review(manifest)
    assert (found.outcome, found.patch) == ("denied", ())
    assert cure in found.reason


def test_the_cure_for_gpushare_in_mib_works():
    assert review(pod(gpushare=16276), RoutingSettings(gpushare_unit="MiB")).outcome == "routed"


@pytest.mark.parametrize("spec", [{"tolerations": "all"}, {"affinity": {"nodeAffinity": []}}])
def test_a_manifest_of_the_wrong_shape(spec):
    with pytest.raises(MalformedError, match=r"\$\.spec"):
        review(pod(gpu=1, spec=spec))


WRONG = {
    "--leave-scheduler": [{"leave_schedulers": (name,)} for name in ("gpubus", "a,b", "", "a'")],
    "--map-resource": [{"resource_map": {own: known}} for own, known in [("cpu", "nvidia.com/gpu"), ("a.b/c", ""), ("nvidia.com/gpu", "nvidia.com/gpumem")]],
    "--share-node-selector": [{"share_node_selector": text} for text in ("", "a", "a in (b)")],
}  # fmt: skip


@pytest.mark.parametrize(("flag", "setting"), [(k, each) for k in WRONG for each in WRONG[k]])
def test_a_wrong_setting_names_its_flag(flag, setting):
    with pytest.raises(UsageError, match=f"^{flag}: "):
        RoutingSettings(**setting)


@pytest.mark.parametrize("profile", ["1g.16gb.gfx", "1g.16gb.me.all", "1g.16gb-me", "2g.32gb.gfx"])
def test_the_profiles_of_the_rtx_pro_4500_are_known(profile):
    assert review(pod(**{f"nvidia.com/mig-{profile}": 1}), ALL).outcome == "routed"
