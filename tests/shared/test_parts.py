import pytest
from hypothesis import given
from hypothesis import strategies as st

from midspan.shared.protocol.parts import Joiner, cut


@given(st.lists(st.binary(max_size=400), max_size=4), st.integers(81, 200))
def test_parts_fit_the_limit_with_their_headers_and_join_again(payloads, limit):
    joiner, messages = Joiner(), [part for payload in payloads for part in cut(payload, limit)]
    for data, headers in messages:
        written = "".join(f"NATS/1.0\r\n{name}: {value}\r\n\r\n" for name, value in (headers or {}).items())
        assert len(written) + len(data) <= limit
    assert [whole for message in messages if (whole := joiner.add(*message)) is not None] == payloads


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_part_is_noticed(lost):
    joiner, parts = Joiner(), cut(bytes(116), 115)
    del parts[lost]
    with pytest.raises(ValueError, match=f"part {lost + 1} of 4"):
        [joiner.add(*part) for part in parts]
