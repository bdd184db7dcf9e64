"""What the scheduler answers about a text without running a model on it: its pseudonyms and its tokens."""

import asyncio

import msgspec

from midspan.services.scheduler.jobs.call import Call
from midspan.services.scheduler.jobs.gate import Gate
from midspan.services.scheduler.jobs.preparation import own_errors_only
from midspan.services.scheduler.served_models import ServedModel, ServedModels
from midspan.shared.protocol import jobs
from midspan.shared.protocol.errors import MidspanError, invalid


class TextServices:
    def __init__(self, models: ServedModels, gate: Gate) -> None:
        self._models = models
        self._gate = gate

    async def preview(self, request: jobs.PreviewRequest, call: Call) -> bytes:
        with self._gate.occupying(call), own_errors_only():
            return self._encoded(await self._models.main.pseudonyms.preview(request, call.owner), "preview")

    async def tokenize(self, body: jobs.TokenizeRequest, call: Call) -> bytes:
        """It needs neither worker, and so works while the cloud is off."""
        request = body.request
        if body.add_special_tokens and request.prompt is None:
            raise invalid("only a prompt gets special tokens; a chat has its template's", "add_special_tokens")
        model = self._permitted_model(request, call)
        images = model.monitor.images
        with self._gate.occupying(call), own_errors_only():
            images.check(request, gets_pseudonyms=False)
            layouts = [layout for _, layout in await images.layouts(request)] if request.images else []
            is_bare = body.add_special_tokens is False
            token_ids = await asyncio.to_thread(model.input_processor.tokens, request, layouts, is_bare)
        return self._encoded(jobs.Tokens(token_ids), "list of tokens")

    async def detokenize(self, body: jobs.DetokenizeRequest, call: Call) -> bytes:
        processor = self._permitted_model(jobs.Request(model=body.model), call).input_processor
        with self._gate.occupying(call), own_errors_only():
            return self._encoded(jobs.Detokenized(await asyncio.to_thread(processor.text, body.token_ids)), "text")

    def _permitted_model(self, request: jobs.Request, call: Call) -> ServedModel:
        model = self._models.chosen_by(request)
        call.model = request.model or call.model
        self._gate.check_model(call, model.names)
        return model

    def _encoded(self, reply: msgspec.Struct, what: str) -> bytes:
        payload = msgspec.json.encode(reply)
        limit = self._models.bus.connection.max_payload
        if len(payload) > limit:
            message = f"the {what} takes {len(payload)} bytes and the broker carries {limit}; send the text in parts"
            raise MidspanError(message, "reply_too_large")
        return payload
