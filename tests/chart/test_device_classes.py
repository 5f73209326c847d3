"""The rights with which the server lists sizes on nodes."""

import pytest

from tests.chart.helm import render


@pytest.mark.parametrize(
    ("version", "apis", "may_patch"),
    [
        ("v1.33.4", [], False),
        ("v1.34.3", ["resource.k8s.io/v1/DeviceClass"], True),
        ("v1.36.0-eks-1a2b3c", [], True),
    ],
)
async def test_the_server_may_list_sizes_wherever_a_class_can_exist(version, apis, may_patch):
    objects = await render({}, version=version, apis=apis)
    rights = {
        (resource, verb)
        for (kind, _), binding in objects.items()
        if kind == "ClusterRoleBinding" and binding["subjects"][0]["name"] == "gpubus-server"
        for rule in objects["ClusterRole", binding["roleRef"]["name"]]["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }
    assert {("deviceclasses", "list"), ("deviceclasses", "watch")} <= rights
    assert (("nodes/status", "patch") in rights) == may_patch
