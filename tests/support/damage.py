"""Hypothesis strategies that spoil a good input a little. Pure noise would never get past a reader's first check."""

import copy

from hypothesis import strategies as st

_AWKWARD = [
    *("", " ", "\0", "\n", "\r", '"', "'", ",", ";", ":", "#", "-", ".", "{", "}", "[", "]", "\ufeff", "%", "@", "~x"),
    *("nan", "inf", "-1", "0", "1e999", "1e99", "9" * 400, "9" * 5000, "٣", "²", "\\ud800", "&a", "*a", "!!x ", "<<: "),
    *("0001-01-01T00:00:00+23:59", "9999-12-31 23:59:59", "12:00 +99:99", "25:61", "31/02/2024 1:00"),
]
awkward_text = st.sampled_from(_AWKWARD) | st.text(max_size=8)
_scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([0, 1, 10**30]) | awkward_text
values = st.recursive(
    _scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=3), max_leaves=4
)


@st.composite
def damaged_bytes(draw, *samples):
    content = draw(st.sampled_from(samples)).encode()
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        patch = draw(awkward_text.map(str.encode) | st.binary(max_size=3))
        content = content[:start] + patch + content[start + draw(st.integers(0, 12)) :]
    return content


@st.composite
def damaged_data(draw, sample):
    """With one or two values, at any depth, replaced or left out."""
    data = copy.deepcopy(sample)
    for _ in range(draw(st.integers(1, 2))):
        if places := list(_places(data)):
            parent, key = places[draw(st.integers(0, len(places) - 1))]
            if draw(st.integers(0, 4)):
                parent[key] = draw(values)
            else:
                del parent[key]
    return data


def _places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from _places(child)
