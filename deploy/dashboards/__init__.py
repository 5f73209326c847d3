"""The Grafana dashboards. `python -m deploy.dashboards` writes them to deploy/grafana."""

from pathlib import Path

from deploy.dashboards import cluster, node, pipeline, teams

FOLDER = Path(__file__).parent.parent / "grafana" / "dashboards"


def files() -> dict[str, str]:
    boards = (cluster.board(), node.board(), pipeline.board(), teams.board())
    return {f"{board.name}.json": board.json() for board in boards}
