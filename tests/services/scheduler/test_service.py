import asyncio

import pytest

from midspan import MidspanError
from midspan.services.scheduler.intake import Intake
from midspan.services.scheduler.service import Scheduler
from midspan.shared.deployment import Deployment
from midspan.shared.jobs import Request
from midspan.shared.settings import Settings
from midspan.shared.telemetry import Tracer


def test_an_unforeseen_error_in_a_request_refuses_it_alone_and_logs_none_of_its_text(tiny, monkeypatch, caplog):
    scheduler = Scheduler(Deployment(Settings(model=str(tiny))), Tracer())
    monkeypatch.setattr(Intake, "tokens", lambda _, request: {}[request.prompt])
    with pytest.raises(MidspanError, match="could not be prepared: KeyError") as error:
        asyncio.run(scheduler._submit(Request(prompt="my secret")))
    assert error.value.code == "invalid_request" and "KeyError" in caplog.text and "secret" not in caplog.text
