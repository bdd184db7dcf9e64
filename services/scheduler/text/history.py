"""Reads the calls in an earlier answer that a client has sent back as the model wrote it."""

from itertools import takewhile

import msgspec
from msgspec.structs import replace

from midspan.services.scheduler.text.formats.tool_format import ToolFormat
from midspan.services.scheduler.text.output.tool_calls import ToolCallFilter
from midspan.services.scheduler.text.scanning.call_reader import ToolSchemas
from midspan.shared.protocol.events import Text, write_events
from midspan.shared.protocol.jobs import Choice, FunctionCall, Message, Request, ToolCall


def with_parsed_calls(request: Request, tool_format: ToolFormat) -> Request:
    """The request as if those calls had come in `tool_calls`. A message to continue stays as it is."""
    if not request.messages or not request.offered_tools or not tool_format.parses_history:
        return request
    messages = list(request.messages)
    schemas = {tool.function.name: tool.function.parameters for tool in request.offered_tools}
    finished = messages[:-1] if request.continue_final_message else messages
    for index, message in enumerate(finished):
        if message.role == "assistant" and message.content and not message.tool_calls:
            following = (messages[later] for later in range(index + 1, len(messages)))
            ids = [result.tool_call_id or "" for result in takewhile(lambda one: one.role == "tool", following)]
            messages[index] = _parsed(message, tool_format, schemas, ids)
    return replace(request, messages=messages)


def _parsed(message: Message, tool_format: ToolFormat, schemas: ToolSchemas, result_ids: list[str]) -> Message:
    """Only whole calls to offered tools that end the message count. They take their results' ids, in order."""
    parser = ToolCallFilter([tool_format], schemas)
    choice = Choice(0, "", [], None)
    write_events(choice, parser.push(Text(message.content or "")) + parser.flush(), has_tools=True)
    if not choice.tool_calls or choice.tool_calls[0].content_offset < len(choice.content or ""):
        return message
    ids = iter(result_ids)
    calls = []
    for call in choice.tool_calls:
        try:
            msgspec.json.decode(call.function.arguments)
        except (msgspec.DecodeError, RecursionError):
            return message
        function = FunctionCall(call.function.name or "", call.function.arguments)
        calls.append(ToolCall(id=next(ids, ""), function=function))
    return replace(message, content=choice.content, tool_calls=calls)
