"""`/tokenize` and `/detokenize` in vLLM's shape, and Anthropic's `/v1/messages/count_tokens`."""

from dataclasses import dataclass

from msgspec import Struct

from midspan.services.gateway.anthropic.request import CountRequest
from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.file_parts import FileParts
from midspan.services.gateway.lenient import refuse_unread
from midspan.services.gateway.openai.chat_request import ChatMessage, chat_messages
from midspan.services.gateway.relay import Relay
from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import Tools, decode_body


class TokenizeBody(Struct, forbid_unknown_fields=True):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: list[ChatMessage] | None = None
    tools: Tools | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class DetokenizeBody(Struct, forbid_unknown_fields=True):
    tokens: list[int]
    model: str | None = None


@dataclass
class Tokenizing:
    catalogue: Catalogue

    async def _choose(self, model: str | None) -> tuple[str, Json]:
        """The model's served name, and the fields that send a job to it."""
        name = await self.catalogue.resolve(model)
        return name, self.catalogue.job_fields(model)

    async def tokenize(self, relay: Relay, body: bytes) -> Json:
        body = await FileParts(TokenizeBody, relay.load_file).as_text(body)
        request = decode_body(body, TokenizeBody)
        refuse_unread(body, request, "messages")
        if request.add_generation_prompt not in (None, not request.continue_final_message):
            raise invalid("a chat ends in a generation prompt, or has continue_final_message", "add_generation_prompt")
        messages = None if request.messages is None else chat_messages(request.messages)
        name, chosen = await self._choose(request.model)
        tokens = await relay.asking_for(request.model).tokenize(
            request.prompt,
            add_special_tokens=request.add_special_tokens,
            messages=messages,
            tools=request.tools,
            chat_template_kwargs=request.chat_template_kwargs,
            continue_final_message=request.continue_final_message,
            **chosen,
        )
        described = self.catalogue.describe(name)
        return {"count": len(tokens), "max_model_len": described["max_model_len"], "tokens": tokens}

    async def detokenize(self, relay: Relay, body: bytes) -> Json:
        request = decode_body(body, DetokenizeBody)
        _, chosen = await self._choose(request.model)
        return {"prompt": await relay.asking_for(request.model).detokenize(request.tokens, model=chosen.get("model"))}

    async def count_tokens(self, relay: Relay, body: bytes) -> Json:
        body = await FileParts(CountRequest, relay.load_file).as_text(body)
        request, job = CountRequest.read(body)
        _, chosen = await self._choose(request.model)
        tokens = await relay.asking_for(request.model).tokenize(**job | chosen)
        return {"input_tokens": len(tokens)}
