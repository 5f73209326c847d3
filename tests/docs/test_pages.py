"""Each page's commands, run on the local stack. A test first sets the scene that its page assumes.

After you add a command to a page, add a `page.shows(…)` here, or else list it in unrun.py.
The first few pages come first because they need a young cluster, in which the policy has learnt
nothing and too few jobs have ended for a forecast.
"""

import json
import re
from pathlib import Path

import pytest
import yaml

from gpubus.local.process import free_port
from tests.chart.helm import render
from tests.docs import shown
from tests.docs.unrun import to_run
from tests.support.manifests import gang_labels, pod

on = pytest.mark.page
LONG = {"sim.gpubus.io/run-seconds": "3600"}
WORKLOAD = "kubectl apply -f examples/workload.yaml"
NOTEBOOK = pod("notebook", mem=8192, on="t4")
_LITTLE_OF_AN_A10 = {"nvidia.com/use-gputype": "A10", "sim.gpubus.io/memory-percent": "10"}
IDLE_NOTEBOOK = pod("notebook", mem=16384, annotations=_LITTLE_OF_AN_A10)


def named(path, labels=None, **options):
    """A pod whose name is written as `namespace/name`."""
    namespace, name = path.split("/")
    made = pod(name, **options)
    made["metadata"] |= {"namespace": namespace, "labels": labels or {}}
    return made


def thing(version, kind, name, namespace=None, **fields):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def team(name, **spec):
    return thing("gpubus.io/v1alpha1", "Team", name, spec=spec)


def job(path, **options):
    namespace, name = path.split("/")
    made = pod(spec={"restartPolicy": "Never"}, **options)
    template = {"metadata": {"annotations": made["metadata"]["annotations"]}, "spec": made["spec"]}
    return thing("batch/v1", "Job", name, namespace, spec={"template": template})


def stateful(path, **options):
    namespace, name = path.split("/")
    template = {"metadata": {"labels": {"app": name}}, "spec": pod(**options)["spec"]}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return thing("apps/v1", "StatefulSet", name, namespace, spec=spec)


async def install_the_charts_roles(page):
    """Only those for people, since the local stack has others of its own."""
    names = ("gpubus-accountant", "gpubus-viewer", "gpubus-workloads")
    roles = [each for each in (await render({})).values() if each["kind"].endswith("Role")]
    page.apply(*(role for role in roles if role["metadata"]["name"] in names))


def may(what):
    return (f"kubectl auth can-i --as=USER {what}", "yes")


def labels_of(name, *keys):
    paths = " ".join("{.metadata.labels." + key.replace(".", r"\.") + "}" for key in keys)
    return f"kubectl get {name} -o jsonpath='[{paths}]'"


async def opens_the_console(page, *words):
    """Run the page's next `gpubus ui`, whose first page must have these words. Returns that page."""
    async with page.starts("gpubus ui", "The console is at …") as said:
        address = re.search(r"http://\S+", said)[0]
        html = await page.run(f"curl -sSfL --cookie '' '{address}'")
    assert [word for word in words if word not in html] == []
    return html


def test_every_page_with_commands_has_a_test():
    tests = (each for name, each in globals().items() if name.startswith("test_"))
    marked = {mark.args[0] for test in tests for mark in getattr(test, "pytestmark", ())}
    assert {name for name in shown.PAGES if to_run(name)} - marked == set()


def test_the_api_server_takes_every_manifest(stack):
    blocks = (block for name in shown.PAGES for block in shown.blocks(name, "yaml"))
    manifests = [block for block in blocks if "\nkind: " in block]
    assert len(manifests) > 3
    for each in manifests:
        stack.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=each)


@on("tutorial.md")
async def test_tutorial(page):
    await page.follow(up_to="kubectl get events")
    await page.shows("kubectl get events", "… Reclaimed pod/work-…")
    await page.follow(up_to="gpubus report -o csv")
    await page.shows("gpubus report -o csv", "…namespace,gpu_hours,…", "…speech,…")


@on("README.md")
async def test_readme(page):
    await page.run(
        "kubectl cordon mixed"
    )  # The tutorial has taught the policy that T4s are scarce.
    await page.sees("gpubus free", "A10 0 of 1 …")
    await page.follow(up_to="gpubus")
    await page.shows("gpubus top node", "t4 … Tesla T4 8192/14910 0% default/notebook")
    await page.run("kubectl uncordon mixed")
    await page.follow(up_to="gpubus")
    await page.shows("gpubus why", "… Remove or wait out default/notebook…")


@on("researchers.md")
async def test_researchers(page, monkeypatch):
    """Every command of the page runs as Ann, who has rights in `ml` alone."""
    admin = page.stack.kubectl
    admin("create", "role", "work", "-n=ml", "--verb=*", "--resource=pods,jobs")
    admin("create", "rolebinding", "ann", "-n=ml", "--role=work", "--user=ann")
    config = yaml.safe_load(Path(page.stack.info.kubeconfig).read_text())
    config["users"][0]["user"]["as"] = "ann"
    config["contexts"][0]["context"]["namespace"] = "ml"
    Path("ann.yaml").write_text(yaml.safe_dump(config))
    ending = {"activeDeadlineSeconds": 3000}
    page.apply(*(named(f"web/secret-{n}", gpu=1, on="t4", spec=ending) for n in range(2)))
    await page.running(2)

    with monkeypatch.context() as patch:
        patch.setenv("KUBECONFIG", "ann.yaml")
        patch.setenv("GPUBUS_DIR", "no-stack")
        await page.follow(up_to="gpubus why")
        said = await page.shows("gpubus why")
        admin("delete", "pod", "-n=web", "secret-0")
        await page.sees("gpubus top pod", "train-… t4 …")
        admin("create", "priorityclass", "urgent", "--value=1000")
        page.apply(named("web/secret", gpu=2, on="t4", spec={"priorityClassName": "urgent"}))
        said += await page.shows("gpubus why")
        said += await page.shows("gpubus report", made_up=True)
        said += await page.shows("gpubus quota", made_up=True)
        said += await opens_the_console(page, "Tesla T4")
    assert "secret" not in said


@on("queue.md")
async def test_queue(page):
    page.apply(
        thing("scheduling.k8s.io/v1", "PriorityClass", "patient", value=1000, preemptionPolicy="Never"),
        named("lab/old", gpu=1, on="t4", spec={"activeDeadlineSeconds": 3000}),
    )  # fmt: skip
    await page.running(1)
    page.apply(named("ml/train", gpu=2, on="t4", spec={"priorityClassName": "patient"}))
    await page.sees("gpubus queue", "ml/train 1 … t4:0-1 …")
    page.apply(named("web/embed-7", gpu=1, on="t4"), named("lab/huge", gpu=16))
    await page.shows("gpubus queue")
    page.blanks["POD"] = "web/embed-7"
    await page.shows("gpubus why POD", "It is number 2 in the queue, behind ml/train.")
    page.apply(*(pod(f"embed-{n}", gpu=2, on="t4") for n in range(7)))
    await page.sees("gpubus queue --unfold", *(f"default/embed-{n} … GPUs" for n in range(7)))
    page.apply(pod("embed-7", gpu=2, on="t4"))
    await page.shows("kubectl describe pod")


@on("CHANGELOG.md")
async def test_changelog(page):
    page.apply(pod("greedy", mem=1000, annotations={"sim.gpubus.io/memory-percent": "200"}))
    await page.shows("gpubus top node -o json | jq", "default/greedy uses 2000 MiB and booked 1000")
    await page.shows("kubectl get events", "default … GPUOverShare pod/greedy …")


@on("accounts.md")
async def test_accounts(page):
    page.apply(
        team("research"),
        *(team(n, parent="research", namespaces=[n], guarantee={"*": 1}) for n in ("speech", "vision")),
        *(named(f"{n}/train", {"team": n}, gpu=1) for n in ("speech", "vision", "sandbox")),
    )  # fmt: skip
    Path("prices.csv").write_text(*shown.blocks("accounts.md", "csv"))
    await page.shows("gpubus report --timezone", made_up=True)
    said = await page.shows("gpubus report -l team=vision", "vision/train …")
    assert "speech" not in said
    said = await page.shows("gpubus report -n speech -n vision", "speech …", "vision …")
    assert "sandbox" not in said
    await page.shows("gpubus report --month last", "No GPU time is on record for that span.")
    await page.shows("gpubus report --by team", made_up=True)
    await page.shows("gpubus accounts export", made_up=True)
    await page.shows("gpubus accounts import")
    await install_the_charts_roles(page)
    token = "create serviceaccounts/gpubus-accountant --subresource=token -n gpubus"
    await page.shows("kubectl -n gpubus create rolebinding", then=may(token))
    await page.run("kubectl -n gpubus delete rolebinding NAME")


@on("api.md")
async def test_api(page):
    page.apply(NOTEBOOK)
    page.blanks["gpupods -n gpubus"] = "gpupods -A"  # The local stack has another namespace.
    await page.shows("kubectl get gpunodes", "… gpunode…/t4 …", "… gpupod…notebook …")


@on("autoscaling.md")
async def test_autoscaling(page):
    await page.shows("kubectl get events", "No resources found")


@on("cli.md")
async def test_cli(page):
    await page.shows("gpubus -h", "Find out why a pod waits:")
    await page.shows("gpubus COMMAND -h", "Examples:")
    page.blanks["bash"] = "bash) && complete -p gpubus && (true"
    await page.shows("source <(", "complete … gpubus")
    page.apply(IDLE_NOTEBOOK)
    await page.run("gpubus cordon t4 --gpu 1")
    await page.shows("gpubus free")
    await page.run("gpubus uncordon t4 --gpu 1")
    page.apply(named("ml/llm", {"app": "llm"}, mem=1000, on="t4"))
    async with page.starts("gpubus -n ml top pods", "llm t4 …"):
        pass
    await page.shows("gpubus top node mixed -d")

    await page.shows("gpubus history --node", "At … 03:00, UTC")
    await page.shows("gpubus accounts export", "Exported …")
    await page.shows("gpubus accounts import", "Nothing to import: …")

    await page.clear()
    window = {"from": "2127-03-04T08:00:00Z", "until": "2127-03-05T08:00:00Z"}
    page.apply(
        team("research", limit={"*": 7}),
        team("speech", parent="research", namespaces=["speech"], guarantee={"H100": 1}),
        team("vision", parent="research", windows=[window | {"guarantee": {"H100": 4}}]),
        *(named(f"web/full-{n}", gpu=1, on="t4") for n in range(2)),
    )
    await page.shows("gpubus quota", made_up=True)

    await page.running(2)
    await page.run("kubectl create rolebinding people -n ml --clusterrole=cluster-admin --user=ann")
    sweep = [named(f"ml/sweep-{n}", gpu=1, on="t4") for n in range(5)]
    page.apply(named("ml/debug", gpu=1, on="t4"))
    page.stack.kubectl("create", "--as=ann", "-f", "-", stdin=yaml.safe_dump_all(sweep))
    await page.shows("gpubus queue", made_up=True)


@on("console.md")
async def test_console(page):
    page.apply(NOTEBOOK)
    page.blanks["8000"] = str(free_port())
    for _ in range(3):
        await opens_the_console(page, "Tesla T4")
    await page.shows("gpubus report", "DAY NAMESPACE …")


@on("evictions.md")
async def test_evictions(page):
    page.apply(job("default/train", gpu=1, on="t4", annotations=LONG))
    await page.running(1)
    await page.run("gpubus drain t4 --reason 'new firmware' && gpubus uncordon t4")
    await page.shows("gpubus why job/train")
    await page.shows("gpubus jobs train", "… Evicted as an operator drains GPUs of t4: …")
    for _ in range(2):
        await page.shows("gpubus history --pod job/train", "… evicted t4 … default/train-…")


@on("first-week.md")
async def test_first_week(page):
    page.apply(IDLE_NOTEBOOK)
    Path("nodes.yaml").write_text(shown.blocks("local-stack.md", "yaml")[0])
    Path("prices.csv").write_text(*shown.blocks("accounts.md", "csv"))
    await page.shows("gpubus doctor --preflight", "workloads ok 1 GPU pod(s); …")
    await page.follow(up_to="gpubus replay")
    await page.shows("gpubus replay", "priced …", "binpack …")
    await page.shows("gpubus doctor", "server ok ready, alone")
    await page.follow(up_to="gpubus drain")
    page.blanks["NODE"] = "mixed"
    await page.shows("gpubus drain", "default/notebook blocked …")
    await page.shows("gpubus report", "…team,parent,…cost…", "…default,…")
    await page.shows("gpubus accounts export", "Exported …")


@on("formats.md")
async def test_formats(page):
    page.apply(team("speech", guarantee={"T4": 1}))
    await page.shows("kubectl wait", "team.gpubus.io/speech condition met")
    await page.shows("kubectl get teams", "speech …")


@on("idle.md")
async def test_idle(page):
    await page.run(WORKLOAD)
    await page.shows("gpubus idle", made_up=True)


@on("install.md")
async def test_install(page):
    await page.shows("gpubus doctor --preflight", then=("cat values.yaml", "routing: opt-in"))
    await page.shows("gpubus doctor", "server ok ready, alone")


@on("local-stack.md")
async def test_local_stack(page):
    tolerant = {"tolerations": [{"key": "team", "operator": "Exists"}]}
    Path("pod.yaml").write_text(json.dumps(pod("wide", gpu=3, spec=tolerant)))
    await page.sees("gpubus plan -f pod.yaml --add-nodes nodes.yaml", "default/wide a …")
    await page.shows("gpubus fault t4 xid", then=("gpubus top node t4 -d", "…Xid 79…"))
    await page.shows("gpubus fault t4 stop", "stopped the agent of t4")
    await page.run("gpubus fault t4 start")
    await page.sees("gpubus uncordon t4 --gpu 0")
    await page.sees("gpubus top node t4 -d", "0 Tesla T4 ok …")
    await page.run("kubectl apply -f examples/teams.yaml")
    await page.shows("kubectl get teams", "search research …")


@on("markers.md")
async def test_markers(page):
    manifest = job("default/job", gpu=1, annotations={"volcano.sh/sla-waiting-time": "1h"})
    Path("job.yaml").write_text(json.dumps(manifest))
    await page.shows("kubectl apply -f job.yaml")


@on("gangs.md")
async def test_gangs(page):
    page.apply(named("default/first", gang_labels("resnet", 2), gpu=1))
    await page.shows("gpubus why gang/resnet", "…the gang lacks 1 member(s), …")


@on("migrating.md")
async def test_migrating(page):
    for plugin in ("gpu", "gpushare"):
        await page.run(f"kubectl label node t4 {plugin}=on gpubus.io/mode-")
        now = labels_of("node/t4", plugin, "gpubus.io/mode")
        await page.shows(f"kubectl label node NODE {plugin}-", then=(now, "[ share]"))
    await page.run("kubectl label node t4 gpubus.io/mode-")


@on("mig.md")
async def test_mig(page):
    now = labels_of("node/t4", "nvidia.com/gpu.deploy.dcgm")
    await page.shows("kubectl label node", then=(now, "[false]"))


@on("node.md")
async def test_node(page):
    await page.shows(
        "kubectl label node", then=(labels_of("node/t4", "gpubus.io/agent"), "[paused]")
    )
    await page.run("kubectl label node t4 gpubus.io/agent-")


@on("operations.md")
async def test_operations(page, monkeypatch):
    await page.shows("gpubus drain NODE --gpu N", "drained t4:0; …")
    await page.shows("gpubus uncordon NODE --gpu N", "uncordoned GPU 0 of t4")
    page.apply(NOTEBOOK)
    await page.shows("gpubus why POD", "default/notebook …t4…")
    await page.shows("gpubus top node NODE -d", "default/notebook 8192 …")
    page.apply(job("default/train", gpu=1))
    page.blanks["job/NAME"] = "job/train"
    await page.shows("gpubus why job/NAME", "What has happened to it:")
    page.blanks["localhost:8080"] = page.stack.info.server.removeprefix("http://")
    await page.shows("curl", "gpubus_ready 1…")


@on("pending.md")
async def test_pending(page):
    await page.run(WORKLOAD)
    await page.running(9)
    await page.run("kubectl apply -f examples/too-big.yaml")
    await page.shows("gpubus why finetune")
    await page.run("kubectl create quota few -n research --hard=pods=0")
    await page.sees("kubectl get quota -n research", "few pods: 0/0 …")
    page.apply(job("research/train", gpu=1))
    await page.shows("gpubus why job/train")


@on("plan.md")
async def test_plan(page):
    await page.shows("gpubus plan -f examples/", "2 of 2 GPU pod(s) would be placed. …")
    Path("jobs/old").mkdir(parents=True)
    Path("team.yaml").write_text(json.dumps(pod("a", mem=1000)))
    Path("jobs/old/b.yaml").write_text(json.dumps(job("default/b", gpu=1)))
    await page.shows("gpubus plan -f team.yaml", "2 of 2 GPU pod(s) would be placed. …")
    page.apply(pod("notebook", mem=8192, annotations={"nvidia.com/use-gputype": "T4"}))
    await page.running(1)
    await page.shows("gpubus plan --without", "default/notebook …too few GPUs of the requested…")
    page.apply(pod("slice", **{"nvidia.com/mig-1g.10gb": 1}))
    await page.shows("gpubus plan", "0 of 1 GPU pod(s) would be placed. …")
    await page.shows("gpubus plan --add-nodes", "1 of 1 GPU pod(s) would be placed. …")


@on("platforms.md")
async def test_platforms(page):
    page.apply(job("default/train", gpu=16))
    page.blanks["KIND/NAME"] = "job/train"
    await page.shows("gpubus why KIND/NAME", "The job default/train wants 1 pod(s): …1 waiting…")


@on("quota.md")
async def test_quota(page):
    page.stack.kubectl("apply", "-f", "-", stdin=shown.blocks("quota.md", "yaml")[0])
    await page.sees("gpubus quota", "speech/budget …")
    page.apply(named("speech/notebook", mem=50000))
    page.blanks["POD"] = "speech/notebook"
    await page.shows("gpubus why POD", "…40000…")


@on("reclaim.md")
async def test_reclaim(page):
    page.apply(named("lab/demo", mem=20000, annotations={"nvidia.com/use-gputype": "A10"}))
    await page.shows("kubectl annotate namespace", "namespace/lab annotated")
    await page.shows("kubectl -n lab annotate pod", "pod/demo annotated")
    one_a_card = (named("lab/rank", mem=8000, on="t4"), stateful("lab/embed", mem=4000, on="t4"))
    for card, manifest in enumerate(one_a_card):
        await page.run(f"gpubus cordon t4 --gpu {1 - card}")
        await page.sees("gpubus top node t4 -d", f"{1 - card} Tesla T4 cordoned …")
        page.apply(manifest)
        await page.running(2 + card)
        await page.run(f"gpubus uncordon t4 --gpu {1 - card}")
    await page.shows("gpubus defrag")
    await page.shows("gpubus cordon", "cordoned GPU 1 of t4; 1 pod(s) stay on it")
    await page.shows("gpubus drain t4 --gpu 1", "drained t4:1; …")
    await page.shows("gpubus drain t4 mixed --dry-run", "lab/embed-0 t4 evictable -")
    await page.shows("gpubus uncordon", "uncordoned GPU 1 of t4")
    await page.shows("gpubus drain t4 mixde", "gpubus: no GPU node is named 'mixde'…", status=1)
    await page.shows("gpubus drain t4 mixed --at")
    await page.sees("gpubus uncordon t4 mixed", "its drain at … is cancelled")


@on("replay.md")
async def test_replay(page):
    nodes = [{"name": name, "gpus": [{"model": "Tesla T4"}] * 8} for name in "abc"]
    Path("nodes.yaml").write_text(yaml.safe_dump({"nodes": nodes}))
    Path("jobs.csv").write_text(*shown.blocks("replay.md", "csv"))
    page.apply(NOTEBOOK)
    await page.shows("kubectl get pods", then=("jq '.items | length' pods.json", "1"))
    await page.shows("gpubus replay --nodes nodes.yaml --pods", "priced …", "spread …")
    await page.shows("gpubus replay --nodes nodes.yaml --jobs", "priced …", "ml …")


@on("security.md")
async def test_security(page):
    await install_the_charts_roles(page)
    token = "create serviceaccounts/gpubus-viewer --subresource=token -n gpubus"
    await page.shows("kubectl -n gpubus create rolebinding", then=may(token))
    await page.shows("kubectl -n research create", then=may("list jobs.batch -n research"))
    page.blanks["speech"] = "audio"  # An earlier page has made that namespace.
    await page.follow(up_to="gpubus top node")
    page.apply(NOTEBOOK)
    said = await page.shows("gpubus top node --as ann", "… another team's pod")
    assert "notebook" not in said
    await page.run("kubectl -n gpubus delete rolebinding NAME")


@on("teams.md")
async def test_teams(page):
    page.apply(job("default/train", gpu=1))
    await page.shows("kubectl get job -o yaml", "gpubus.io/job-creator: …")


@on("trial.md")
async def test_trial(page):
    await page.follow(up_to="kubectl label namespace TEAM gpubus.io/webhook-")
    await page.sees(labels_of("namespace/speech", "gpubus.io/webhook"), "[enabled]")
    page.apply(stateful("speech/first", mem=1000, on="t4"))
    await page.running(1)  # The webhook lets it past the taint.
    await page.follow()
    await page.sees("kubectl get node t4 -o jsonpath='[{.spec}]'", "[{}]")
    await page.sees("kubectl get pods -n speech -o wide", "first-0 …")
    await page.run("kubectl label node t4 gpubus.io/mode-")
