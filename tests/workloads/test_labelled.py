"""The index of labels chooses what a pass over all objects would."""

from hypothesis import given
from hypothesis import strategies as st

from gpubus.workloads.labelled import Labelled
from pipeline.kube.selectors import LabelSelector, Requirement

WORD = st.sampled_from("abc")
LABELS = st.dictionaries(WORD, WORD)
OPERATOR = st.sampled_from(["In", "NotIn", "Exists", "DoesNotExist"])
REQUIREMENT = st.builds(Requirement, WORD, OPERATOR, st.lists(WORD, max_size=2).map(tuple))
SELECTOR = st.builds(LabelSelector, LABELS, st.lists(REQUIREMENT, max_size=2).map(tuple))


@given(st.lists(st.tuples(WORD, LABELS), min_size=8), st.lists(SELECTOR, max_size=3))
def test_it_chooses_the_matches_of_one_namespace_in_order(objects, selectors):
    items = [(namespace, labels, at) for at, (namespace, labels) in enumerate(objects)]
    assert Labelled(items).chosen("a", *selectors) == [
        at
        for namespace, labels, at in items
        if namespace == "a" and any(each.matches(labels) for each in selectors)
    ]
