"""JSON that is deeper than Python's stack."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from consumers.extender.wire import read_args
from pipeline.events import MalformedError, decode, encode
from pipeline.nesting import MAX_DEPTH, flattened
from pipeline.routing.manifest import read_manifest
from tests.support.cluster import PODS, binding
from tests.support.manifests import pod
from tests.support.service import node, service

TEXT = st.text(alphabet='[]{}"\\,é\n')
VALUES = st.recursive(
    TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8
)


@given(VALUES, VALUES)
def test_only_the_deep_part_is_lost(before, after):
    deep = "[" * 100 + json.dumps(after) + "]" * 100
    text = f"[{json.dumps(before)}, {deep}, {json.dumps(after)}, {deep}]"
    first, cut, second, again = json.loads(flattened(text.encode()))
    assert (first, second) == (before, after)
    assert json.dumps(cut) == json.dumps(again) == "[" * 63 + "]" * 63


@pytest.mark.parametrize("shift", range(8))
def test_long_strings_of_brackets_and_escapes_are_kept_whole(shift):
    text = "x" * shift + '\\"[{' * 30_000
    deep = '{"a":' * 2000 + json.dumps(text) + "}" * 2000
    before, cut, after = decode(f"[{json.dumps(text)}, {deep}, {json.dumps(text)}]", list)
    assert before == after == text
    assert json.dumps(cut) == '{"a": ' * 62 + "{}" + "}" * 62


FIELDS = {
    "wide": "{" + ",".join(f'"k:{{\\"n\\":{n}}}":{{}}' for n in range(20_000)) + "}",
    **{f"{n} deep": '{"f:a":' * n + "{}" + "}" * n for n in (800, 9000)},
}


@pytest.mark.parametrize("fields", FIELDS.values(), ids=list(FIELDS))
def test_managed_fields_change_nothing_that_is_read_of_a_pod(fields):
    plain = pod("a", mem=1024)
    plain["metadata"] |= {"uid": "a", "labels": {"managedFields": "stays"}}
    managed = {"managedFields": [{"manager": "m", "fieldsV1": msgspec.Raw(fields)}]}
    filled = plain | {"metadata": managed | plain["metadata"]}
    assert read_manifest(encode(filled)) == plain
    offers = [encode({"Pod": each, "NodeNames": ["n"]}) for each in (filled, plain)]
    assert read_args(offers[0]) == read_args(offers[1])


@pytest.mark.parametrize(
    "text", ["[" * 10**7, "[" * 20 * MAX_DEPTH + "]" * 20 * MAX_DEPTH], ids=["open", "closed"]
)
def test_past_the_limit_it_is_refused(text):
    with pytest.raises(MalformedError, match=f"the limit is {MAX_DEPTH} levels"):
        decode(text, msgspec.Raw)


async def test_a_tenants_deep_pod_blinds_neither_the_list_nor_the_watch(plane, api):
    async def create(name):
        manifest, levels = pod(name, mem=1024), 9000
        fields = msgspec.Raw('{"f:spec":' + '{"f:a":' * levels + "{}" + "}" * (levels + 1))
        entry = {"manager": "m", "operation": "Apply", "apiVersion": "v1", "fieldsType": "FieldsV1"}
        manifest["metadata"]["managedFields"] = [entry | {"fieldsV1": fields}]
        body = await api.call("POST", PODS, manifest)
        assert body.count(b'"f:a"') == levels
        return json.loads(flattened(body))

    listed = await create("listed")
    async with service(plane, api, [node("a", 16384)]) as cluster:
        for created in (listed, await create("watched")):
            assert await cluster.verb("bind", binding(created, "a")) == {"Error": ""}
        await cluster.until_booked("a", [2048])
