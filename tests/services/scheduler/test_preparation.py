import pytest

from midspan import MidspanError
from midspan.services.scheduler.jobs.preparation import Preparation
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.jobs import Request
from midspan.shared.split.deployment import Deployment


def test_an_unforeseen_error_in_a_request_refuses_it_alone_and_logs_none_of_its_text(tiny, monkeypatch, caplog):
    preparation = Preparation(InputProcessor(Deployment(Settings(model=str(tiny)))), None, None, None)
    monkeypatch.setattr(InputProcessor, "tokens", lambda _, request, layouts: {}[request.prompt])
    with pytest.raises(MidspanError, match="could not be prepared: KeyError") as error:
        preparation.first_sequence(Request(prompt="my secret"), 100)
    assert error.value.code == "invalid_request" and "KeyError" in caplog.text and "secret" not in caplog.text
