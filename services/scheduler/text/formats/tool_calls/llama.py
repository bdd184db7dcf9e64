"""Llama 3: `{"name": "weather", "parameters": {...}}`, at the start of the answer or after `<|python_tag|>`."""

from midspan.services.scheduler.text.formats.call_layout import QUOTED_NAME, CallLayout
from midspan.services.scheduler.text.formats.tool_format import PROBE_KEY, PROBE_TOOL, ToolFormat

PYTHON_TAG = "<|python_tag|>"

LLAMA = ToolFormat(
    name="llama",
    signature=f'"{PROBE_TOOL}", "parameters": {{"{PROBE_KEY}"',
    layout=CallLayout(first=PYTHON_TAG, heading=f'{{"name": {QUOTED_NAME}, "parameters": ', ending="}", between="; "),
    markers=(PYTHON_TAG,),
    wrappers=(PYTHON_TAG,),
)
FORMATS = [LLAMA]
