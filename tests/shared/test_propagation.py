import pytest
from hypothesis import given
from hypothesis import strategies as st

from midspan.shared.tracing.propagation import parse_traceparent
from midspan.shared.tracing.span import Context

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@given(st.builds(Context, st.integers(1, 2**128 - 1), st.integers(1, 2**64 - 1), st.booleans()))
def test_a_context_survives_its_header(context):
    assert parse_traceparent(context.traceparent) == context


def test_a_later_version_keeps_its_ids_and_nothing_else():
    assert parse_traceparent(f"01-{TRACE}-{SPAN}-03-secret").traceparent == f"00-{TRACE}-{SPAN}-01"


@pytest.mark.parametrize("header", [None, "", "nonsense", f"ff-{TRACE}-{SPAN}-01", f"00-{'0' * 32}-{SPAN}-01"])
def test_an_invalid_header_names_no_parent(header):
    assert parse_traceparent(header) is None
