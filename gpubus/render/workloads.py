"""The tables of `gpubus jobs` and `gpubus serving`."""

from collections.abc import Iterable, Mapping, Sequence

from consumers.api.timeline import Moment
from gpubus.client.scope import Scope
from gpubus.render.format import age, utc_time
from gpubus.render.grid import Grid, Page
from gpubus.render.timeline import draw_timeline
from gpubus.workloads.jobs import Job
from gpubus.workloads.past import Evicted
from gpubus.workloads.pods import INVALID, WHOLE
from gpubus.workloads.serving import Endpoint, Serving


def draw_jobs(
    page: Page, jobs: Sequence[Job], scope: Scope, evicted: Mapping[str, Evicted] | None = None
) -> None:
    if not jobs:
        page.say(scope.none_of("job"))
    headers = ("NAME", "STATUS", "TRAINER", "DURATION", "GPUS", "HELD", "CHIEF ON")
    grid = Grid(*headers, wide=("PRIORITY", "NODES"), right=["HELD"])
    for job in jobs:
        grid.add(
            scope.label(job.namespace, job.name),
            job.status,
            job.trainer,
            _age(job.duration),
            _gpus(job.gpus),
            str(job.allocated_gpus),
            next((each.node for each in job.instances if each.chief), "") or "-",
            job.priority,
            _nodes(each.node for each in job.instances),
            style="red" if job.status == "FAILED" else "dim" if job.ended else "",
        )
        if last := (evicted or {}).get(job.uuid):
            grid.remark(f"{utc_time(last.time)}: {last.reason}", indent=2, style="yellow")
    page.table(grid)


def draw_job(page: Page, job: Job, past: Sequence[Moment] = ()) -> None:
    facts = {
        "Name": job.name,
        "Namespace": job.namespace,
        "Status": job.status,
        "Trainer": job.trainer,
        "Priority": job.priority,
        "Duration": _age(job.duration),
        "GPUs": ", ".join(_gpus(job.gpus)),
        "Held": f"{job.allocated_gpus} of {job.request_gpus}",
    }
    page.facts(facts.items())
    grid = Grid("INSTANCE", "STATUS", "AGE", "CHIEF", "GPUS", "NODE")
    for each in job.instances:
        chief = "yes" if each.chief else "-"
        grid.add(each.name, each.status, _age(each.age), chief, _gpus(each.gpus), each.node or "-")
    _instances(page, grid)
    draw_timeline(page, past)


def draw_servings(page: Page, servings: Sequence[Serving], scope: Scope) -> None:
    if not servings:
        page.say(scope.none_of("serving job"))
    headers = ("NAME", "TYPE", "VERSION", "READY", "ADDRESS, PORTS", "GPUS")
    grid = Grid(*headers, wide=("STATUS", "AGE", "NODES"))
    for each in servings:
        grid.add(
            scope.label(each.namespace, each.name),
            each.type,
            each.version or "-",
            f"{each.available_instances}/{each.desired_instances}",
            [each.ip, *map(_port, each.endpoints)],
            _gpus(each.gpus),
            each.status,
            _age(each.age),
            _nodes(pod.node_name for pod in each.instances),
            style="red" if each.available_instances < each.desired_instances else "",
        )
    page.table(grid)


def draw_serving(page: Page, serving: Serving) -> None:
    facts = {
        "Name": serving.name,
        "Namespace": serving.namespace,
        "Type": serving.type,
        "Version": serving.version or "-",
        "Status": serving.status,
        "Desired": str(serving.desired_instances),
        "Available": str(serving.available_instances),
        "Age": _age(serving.age),
        "Address": serving.ip,
        "Ports": ", ".join(map(_port, serving.endpoints)) or "-",
        "GPUs": ", ".join(_gpus(serving.gpus)),
    }
    page.facts(facts.items())
    grid = Grid("INSTANCE", "STATUS", "AGE", "READY", "RESTARTS", "GPUS", "NODE")
    for each in serving.instances:
        grid.add(
            each.name,
            each.status,
            _age(each.age),
            f"{each.ready_containers}/{each.total_containers}",
            str(each.restart_count),
            _gpus(each.gpus),
            each.node_name or "-",
        )
    _instances(page, grid)


def _instances(page: Page, grid: Grid) -> None:
    page.gap()
    page.table(grid)
    if not grid.rows:
        page.say("It has no pods.")


def _nodes(names: Iterable[str]) -> list[str]:
    return sorted(set(filter(None, names))) or ["-"]


def _age(duration: str) -> str:
    return age(int(duration.removesuffix("s")))


def _gpus(shapes: Mapping[str, int]) -> list[str]:
    special = {WHOLE: "{}", INVALID: INVALID}
    texts = [special.get(shape, "{}x{}").format(n, shape) for shape, n in shapes.items()]
    return texts or ["0"]


def _port(endpoint: Endpoint) -> str:
    outer = f"{endpoint.node_port}->" if endpoint.node_port else ""
    return f"{endpoint.name}:{outer}{endpoint.port}".removeprefix(":")
