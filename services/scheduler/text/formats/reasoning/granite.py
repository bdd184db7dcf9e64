"""Granite 3.2 and 3.3 set reasoning apart in plain text, as their templates ask of them when `thinking` is on."""

from midspan.services.scheduler.text.formats.reasoning_format import ReasoningFormat

GRANITE_32 = ReasoningFormat(
    "Here is my thought process:", "Here is my response:", markers=(), gap="\n\n", signature="'Here is my response:'"
)
GRANITE_33 = ReasoningFormat(
    "<think>",
    "</think>",
    markers=(),
    gap="\n\n",
    signature="<response></response>",
    answer_tags=("<response>", "</response>"),
)
FORMATS = [GRANITE_32, GRANITE_33]
