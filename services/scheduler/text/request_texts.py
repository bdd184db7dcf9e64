"""Every text of a request that can reach the model, and the way to put another in its place."""

import json
from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeAlias

from msgspec.structs import replace

from midspan.services.scheduler.pseudonyms.reading.view import Syntax
from midspan.shared.protocol.jobs import (
    Function,
    Message,
    NamedTool,
    Prediction,
    Request,
    ResponseFormat,
    StructuredOutputs,
    Tool,
    ToolCall,
)

Change: TypeAlias = Callable[[str, Syntax], str]

_ROLES = "system", "developer", "user", "assistant", "tool"
_OF_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames", "contentSchema"),
    *("additionalProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
"""Keywords that hold a schema, or a list of them."""
_OF_NAMED_SCHEMAS = {"properties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_OF_DATA = {"const", "enum", "default", "examples", "required", "dependentRequired", "title", "description", "$ref"}
_OF_SYNTAX = {
    *("type", "format", "$schema", "contentEncoding", "contentMediaType", "multipleOf", "uniqueItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minContains", "maxContains", "minProperties", "maxProperties"),
}
"""Keywords whose values mean something to the grammar, and name no one."""


class TextChanger:
    """Gives each text to `change`, always in the same order, the earlier turns first.

    Stop strings are left out: they never reach the model, and are looked for in the restored answer. Nor does `hide`.
    """

    def __init__(self, change: Change) -> None:
        self._change = change
        self.limits_spelling = False
        """Whether the request holds some text to a length or a pattern, which a stand-in has to fit too."""

    def request(self, request: Request) -> Request:
        choice = request.tool_choice
        if isinstance(choice, NamedTool):
            choice = replace(choice, function=replace(choice.function, name=self._text(choice.function.name)))
        variables = request.chat_template_kwargs
        return replace(
            request,
            tool_choice=choice,
            tools=request.tools and [self._tool(tool) for tool in request.tools],
            chat_template_kwargs=variables and {name: self._data(value) for name, value in variables.items()},
            prompt=self._optional(request.prompt),
            messages=request.messages and [self._message(message) for message in request.messages],
            response_format=request.response_format and self._response_format(request.response_format),
            structured_outputs=request.structured_outputs and self._structured_outputs(request.structured_outputs),
            prediction=request.prediction and self._prediction(request.prediction),
        )

    def _text(self, text: str, syntax: Syntax = "text") -> str:
        self.limits_spelling |= syntax in ("regex", "grammar")
        return self._change(text, syntax)

    def _optional(self, text: str | None, syntax: Syntax = "text") -> str | None:
        return text and self._text(text, syntax)

    def _message(self, message: Message) -> Message:
        syntax: Syntax = "answer" if message.role == "assistant" else "text"
        changed = Message(
            role=message.role if message.role in _ROLES else self._text(message.role),
            reasoning_content=self._optional(message.reasoning_content, syntax),
            content=None if message.images else self._optional(message.content, syntax),
            name=self._optional(message.name),
            tool_calls=message.tool_calls and [self._call(call) for call in message.tool_calls],
            tool_call_id=self._optional(message.tool_call_id),
        )
        if message.images:
            # Stand-ins have other lengths than their values, so the images' places move.
            texts = [text and self._text(text, syntax) for text in message.texts_around_images()]
            places = zip(message.images, accumulate(map(len, texts)), strict=False)
            changed.content = "".join(texts)
            changed.images = [replace(image, content_offset=offset) for image, offset in places]
        return changed

    def _call(self, call: ToolCall) -> ToolCall:
        function = call.function
        if isinstance(function.arguments, str):
            arguments: str | dict[str, Any] = self._text(function.arguments, "answer")
        else:
            # As one text, so that a key such as "passport" announces its value.
            arguments = json.loads(self._text(json.dumps(function.arguments, ensure_ascii=False), "answer"))
        function = replace(function, name=self._text(function.name), arguments=arguments)
        return replace(call, id=self._text(call.id), function=function)

    def _tool(self, tool: Tool) -> Tool:
        function = tool.function
        changed = Function(
            self._text(function.name),
            self._optional(function.description),
            self._schema(function.parameters),
            function.strict,
        )
        return Tool(tool.type, changed)

    def _response_format(self, wanted: ResponseFormat) -> ResponseFormat:
        if not (inner := wanted.json_schema):
            return wanted
        inner = replace(inner, schema=self._schema(inner.schema), description=self._optional(inner.description))
        return replace(wanted, json_schema=inner)

    def _structured_outputs(self, wanted: StructuredOutputs) -> StructuredOutputs:
        return StructuredOutputs(
            json=self._schema(wanted.json),
            regex=self._optional(wanted.regex, "regex"),
            choice=wanted.choice and [self._text(one) for one in wanted.choice],
            grammar=self._optional(wanted.grammar, "grammar"),
        )

    def _prediction(self, prediction: Prediction) -> Prediction:
        """Its parts are joined first, since a name may lie across two."""
        return replace(prediction, content=self._text(prediction.text))

    def _schema(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self._schema(one) for one in schema]
        if not isinstance(schema, dict):
            return self._data(schema)
        self.limits_spelling |= "maxLength" in schema or "minLength" in schema
        return dict(self._keyword(keyword, value) for keyword, value in schema.items())

    def _keyword(self, keyword: str, value: Any) -> tuple[str, Any]:
        if keyword in _OF_SYNTAX and not isinstance(value, dict):
            return keyword, value
        if keyword in _OF_SCHEMAS:
            return keyword, self._schema(value)
        if keyword == "pattern" and isinstance(value, str):
            return keyword, self._text(value, "regex")
        if isinstance(value, dict) and (keyword in _OF_NAMED_SCHEMAS or keyword == "patternProperties"):
            syntax: Syntax = "regex" if keyword == "patternProperties" else "text"
            return keyword, {self._text(name, syntax): self._schema(one) for name, one in value.items()}
        return keyword if keyword in _OF_DATA else self._text(keyword), self._data(value)

    def _data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return [self._data(one) for one in value]
        if isinstance(value, dict):
            return {self._text(name): self._data(one) for name, one in value.items()}
        if isinstance(value, int) and not isinstance(value, bool):
            return int(self._text(str(value)))
        return value
