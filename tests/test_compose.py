"""compose.yaml's own commands and variables make a cluster. No container is started."""

import re
from pathlib import Path

import yaml
from processes import MIDSPAN, Services, eventually
from servers import http_server

from midspan import Client

SERVICES = yaml.safe_load((Path(__file__).parent.parent / "compose.yaml").read_text())["services"]


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert ports == ["127.0.0.1:4222:4222", "127.0.0.1:16686:16686"]


def test_its_services_answer_and_send_their_spans():
    spans = bytearray()

    def collect(_method, _path, body):
        spans.extend(body)
        return 200, {}, b""

    with Services() as services, http_server(collect) as collector, Client(services.url) as client:
        services.broker()
        addresses = {"nats://nats:4222": services.url, "http://jaeger:4318": collector}
        for service in (service for service in SERVICES.values() if "build" in service):
            values = {name: re.sub(r"\$\{\w+:-(.*)}", r"\1", value) for name, value in service["environment"].items()}
            values = {name: addresses[value] if "://" in value else value for name, value in values.items()}
            services.spawn(*MIDSPAN, *service["command"], **values)
        eventually(lambda: client.status()["ready"])
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in client.generate(messages=question, temperature=0, max_tokens=12).text
        eventually(lambda: all(b"midspan-" + name in spans for name in (b"scheduler", b"edge", b"cloud")))
