"""Files in a request, on each API."""

import asyncio
import base64
import json

import pytest
from documents import docx_of, pdf_of

from midspan import MidspanError
from midspan.services.gateway.anthropic.messages import Messages
from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.dialect import field_of
from midspan.services.gateway.file_parts import MAX_FILES
from midspan.services.gateway.intake import read_request
from midspan.services.gateway.openai.chat import Chat
from midspan.services.gateway.openai.responses import Responses
from midspan.shared.config.settings import Settings

PDF = base64.b64encode(pdf_of(["The rent is 90."])).decode()
PROMPT = "<document>\nTitle: lease\nThe rent is 90.\n</document>"
INLINE = {"filename": "lease", "file_data": f"data:application/pdf;base64,{PDF}"}
SOURCE = {"type": "base64", "media_type": "application/pdf", "data": PDF}
URL = "http://127.0.0.1:9/lease.pdf"


class Scheduler:
    async def status(self):
        return {"model": "only"}


async def load_file(file_id):
    if file_id != "file-1":
        raise MidspanError("there is no such file", "not_found")
    return "lease", docx_of(["The rent is 90."])


def read(dialect, *parts, **fields):
    body = {"input" if dialect is Responses else "messages": [{"role": "user", "content": parts}], **fields}
    if dialect is Messages:
        body["max_tokens"] = 9
    return asyncio.run(read_request(dialect, json.dumps(body).encode(), Catalogue(Scheduler(), Settings()), load_file))


def file(**fields):
    return {"type": "file", "file": fields}


def document(source, **fields):
    return {"type": "document", "source": source, **fields}


@pytest.mark.parametrize(
    ("dialect", "part"),
    [
        (Chat, file(**INLINE)),
        (Chat, file(filename="lease", file_data=PDF, file_id=None)),
        (Chat, file(file_id="file-1")),
        (Responses, {"type": "input_file", **INLINE}),
        (Responses, {"type": "input_file", "file_id": "file-1"}),
        (Messages, document(SOURCE, title="lease", cache_control={"type": "ephemeral"})),
        (Messages, document({"type": "file", "file_id": "file-1"})),
    ],
)
def test_a_file_is_the_same_text_in_its_place_on_every_api(dialect, part):
    kind = "input_text" if dialect is Responses else "text"
    request = read(dialect, {"type": kind, "text": "Read"}, part, {"type": kind, "text": "How much?"})
    (job,) = request.jobs
    assert [message.content for message in job["messages"]] == [f"Read\n{PROMPT}\nHow much?"]
    assert request.model == "only"


def test_a_tools_result_may_be_a_file():
    result = {"type": "tool_result", "tool_use_id": "a", "content": [document(SOURCE, title="lease")]}
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_file", **INLINE}]}
    for request in read(Messages, result), read(Responses, input=[output]):
        assert [(one.role, one.content) for one in request.jobs[0]["messages"]] == [("tool", PROMPT)]


def test_a_calls_arguments_are_not_taken_for_a_file():
    use = {"type": "tool_use", "id": "a", "name": "send", "input": {"content": [document(SOURCE)]}}
    (message,) = read(Messages, messages=[{"role": "assistant", "content": [use]}]).jobs[0]["messages"]
    assert message.tool_calls[0].function.arguments == use["input"]


@pytest.mark.parametrize(
    ("dialect", "part", "cause", "field"),
    [
        (Chat, file(file_data=URL), "no URLs", ""),
        (Chat, file(file_id=URL), "no URLs", ""),
        (Responses, {"type": "input_file", "file_url": URL}, "no URLs", ""),
        (Messages, document({"type": "url", "url": URL}), "no URLs", ""),
        (Chat, file(file_data="a!"), "not valid base64", ""),
        (Chat, file(filename="a"), "either", ""),
        (Chat, file(file_id="file-1", **INLINE), "either", ""),
        (Chat, file(filename="a.pdf", file_data="AAAA"), "cannot read a.pdf", ""),
        (Chat, file(filename=7), "Expected", ".file.filename"),
        (Chat, file(**INLINE, pages="1-2"), "not supported", ".file.pages"),
        (Chat, file(**INLINE) | {"text": "Hi"}, "not supported", ".text"),
        (Messages, document(SOURCE, title=7), "string", ".title"),
    ],
)
def test_a_wrong_file_is_refused_at_its_place(dialect, part, cause, field):
    with pytest.raises(MidspanError, match=cause) as caught:
        read(dialect, part)
    place = "input[0].content[0]" if dialect is Responses else "messages[0].content[0]"
    assert (caught.value.code, field_of(caught.value)) == ("invalid_request", place + field)


def test_a_request_has_only_so_many_files():
    parts = [file(file_data="SGk=")] * MAX_FILES
    assert read(Chat, *parts).jobs[0]["messages"][0].content.count("\nHi\n") == MAX_FILES
    with pytest.raises(MidspanError, match=f"may have {MAX_FILES} files"):
        read(Chat, *parts, parts[0])
