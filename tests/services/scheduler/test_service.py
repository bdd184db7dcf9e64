import asyncio

import pytest

from midspan import MidspanError
from midspan.services.scheduler.service import SchedulerService
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.jobs import Request
from midspan.shared.split.deployment import Deployment
from midspan.shared.tracing.tracer import Tracer


def test_an_unforeseen_error_in_a_request_refuses_it_alone_and_logs_none_of_its_text(tiny, monkeypatch, caplog):
    scheduler = SchedulerService(Deployment(Settings(model=str(tiny))), Tracer())
    monkeypatch.setattr(InputProcessor, "tokens", lambda _, request: {}[request.prompt])
    with pytest.raises(MidspanError, match="could not be prepared: KeyError") as error:
        asyncio.run(scheduler._submit(Request(prompt="my secret")))
    assert error.value.code == "invalid_request" and "KeyError" in caplog.text and "secret" not in caplog.text
