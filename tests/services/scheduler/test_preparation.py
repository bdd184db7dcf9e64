import pytest

from midspan import MidspanError
from midspan.services.scheduler.jobs.preparation import Preparation
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.errors import Overflow
from midspan.shared.protocol.jobs import Request, failure_reply
from midspan.shared.split.deployment import Deployment


def test_an_unforeseen_error_in_a_request_refuses_it_alone_and_logs_none_of_its_text(tiny, monkeypatch, caplog):
    preparation = Preparation(InputProcessor(Deployment(Settings(model=str(tiny)))), None, None, None)
    monkeypatch.setattr(InputProcessor, "tokens", lambda _, request, layouts: {}[request.prompt])
    with pytest.raises(MidspanError, match="could not be prepared: KeyError") as error:
        preparation.first_sequence(Request(prompt="my secret"), 100)
    assert error.value.code == "invalid_request" and "KeyError" in caplog.text and "secret" not in caplog.text


def test_an_overflow_has_its_numbers_as_fields_of_the_failure(tiny):
    preparation = Preparation(InputProcessor(Deployment(Settings(model=str(tiny)))), None, None, None)

    def overflow_of(request):
        with pytest.raises(MidspanError) as error:
            preparation.first_sequence(request, 100)
        return failure_reply(error.value).error.as_error().overflow

    assert overflow_of(Request(prompt_token_ids=[5] * 100)) == Overflow(100, 99)
    assert overflow_of(Request(prompt_token_ids=[5] * 40_000)) == Overflow(40_000, 99)
    far_too_long = overflow_of(Request(prompt=" word" * 100_000))
    assert far_too_long.max_prompt_tokens == 32_767 < far_too_long.prompt_tokens < 100_000
