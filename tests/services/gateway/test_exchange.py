"""Answers that a real model seldom gives, from a client that stands in for the cluster."""

import pytest
from starlette.testclient import TestClient

from midspan.services.gateway import service
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.jobs import Choice, ParsedFunction, ParsedToolCall, Reply, Stats, Usage
from midspan.shared.tracing.tracer import Tracer

MESSAGE = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
MESSAGE |= {"tools": [{"name": "add", "input_schema": {}}]}


@pytest.fixture
def serving(monkeypatch):
    def serving(answer):
        async def status(_):
            return {"model": "any"}

        async def generate(_, **__):
            return Reply(finished=True, choices=[answer()], usage=Usage(1, 1), stats=Stats())

        monkeypatch.setattr(service.AsyncClient, "status", status)
        monkeypatch.setattr(service.AsyncClient, "generate", generate)
        return service.Gateway(Settings(), Tracer())

    return serving


@pytest.mark.parametrize(("value", "kind", "reason"), [("1", "tool_use", "tool_use"), ("one", "text", "end_turn")])
def test_a_message_stops_for_a_tool_only_if_it_has_a_call(serving, value, kind, reason):
    function = ParsedFunction(name="add", arguments=f'{{"a": {value}}}')
    call = ParsedToolCall(index=0, id="call_1", type="function", function=function, content_offset=0)
    gateway = serving(lambda: Choice(0, "", [], "stop", content="", tool_calls=[call]))
    message = TestClient(gateway.app).post("/v1/messages", json=MESSAGE).json()
    assert ([block["type"] for block in message["content"]], message["stop_reason"]) == ([kind], reason)


def test_a_fault_of_the_gateways_own_is_counted_as_500_and_not_as_a_hang_up(serving):
    gateway = serving(lambda: 1 / 0)
    client = TestClient(gateway.app, raise_server_exceptions=False)
    assert client.post("/v1/messages", json=MESSAGE).status_code == 500
    assert b'midspan_requests_total{route="/v1/messages",status="500"} 1.0' in gateway._metrics.render(None)
