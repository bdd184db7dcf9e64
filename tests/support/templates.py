"""Chat templates: small ones of our own, each with the markers and the demands of one family's, and real ones."""

import ast
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple


def deepseek(text):
    """Its markers, written here with a plain bar and underscores."""
    return re.sub(r"<\|\w+\|>", lambda found: found[0].replace("|", "\uff5c").replace("_", "\u2581"), text)


class Family(NamedTuple):
    template: str
    plain: tuple[str, ...] = ()
    special: tuple[str, ...] = ()


def _template(calls, prompt="", tools="{{ tools | tojson if tools }}", said="{{ m.content }}", result=""):
    turn = "{% if m.role == 'tool' %}" + result + "{% endif %}" + said + "{% if m.tool_calls %}" + calls + "{% endif %}"
    turns = "{% for m in messages %}({{ m.role }})" + turn + "{% endfor %}"
    return tools + turns + "{% if add_generation_prompt %}(assistant){{ '\\n' }}" + prompt + "{% endif %}"


def _each(call, between=""):
    rest = "{{ '" + between + "' if not loop.last }}{% endfor %}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + rest


def _nine(id):
    return "{{ " + id + " if " + id + " | length == 9 and " + id + ".isalnum() else raise_exception('a bad id') }}"


_THINK, _TAGS = ("<think>", "</think>"), ("<tool_call>", "</tool_call>")
_DEEPSEEK = tuple(
    deepseek(f"<|tool_{name}|>") for name in ("calls_begin", "calls_end", "call_begin", "call_end", "sep")
)
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_FENCED = "<|tool_call_begin|>function<|tool_sep|>{{ f.name + '\\n```json\\n' + f.arguments }}\n```<|tool_call_end|>"
_PARAMETERS = (
    "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
)

TEMPLATES = {
    "qwen3": Family(
        _template(
            _each("<tool_call>\n" + _JSON + "}\n</tool_call>", "\\n"),
            prompt="{{ '<think>\\n\\n</think>' if enable_thinking is false }}",
            said="{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}",
        ),
        plain=_THINK + _TAGS,
    ),
    "qwen3-coder": Family(
        _template(_each("<tool_call>\n<function={{ f.name }}>\n" + _PARAMETERS + "</function>\n</tool_call>")),
        plain=_THINK + _TAGS,
    ),
    "llama": Family(
        _template(
            "{{ raise_exception('one call a turn') if m.tool_calls[1:] }}"
            + _each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
        ),
        special=("<|python_tag|>",),
    ),
    "mistral-list": Family(
        _template(
            "[TOOL_CALLS][" + _each(_JSON + ', "id": "' + _nine("c.id") + '"}', ", ") + "]",
            result=_nine("m.tool_call_id"),
        ),
        special=("[TOOL_CALLS]",),
    ),
    "magistral": Family(
        _template(
            _each("[TOOL_CALLS]{{ f.name }}[CALL_ID]" + _nine("c.id") + "[ARGS]{{ f.arguments | tojson }}"),
            tools="Ponder within [THINK] and [/THINK]. {{ tools | tojson if tools }}",
            result=_nine("m.tool_call_id"),
        ),
        special=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "deepseek-r1": Family(
        _template(
            deepseek("{% if m.content is none %}<|tool_calls_begin|>" + _each(_FENCED, "\\n") + "<|tool_calls_end|>")
            + "{% endif %}",
            prompt="{{ '<think>\\n' }}",
            tools="",
            said="{{ m.content or '' }}",
        ),
        plain=_THINK + _DEEPSEEK,
    ),
    "deepseek-v3.1": Family(
        _template(
            deepseek(
                "<|tool_calls_begin|>"
                + _each("<|tool_call_begin|>{{ f.name }}<|tool_sep|>{{ f.arguments }}<|tool_call_end|>")
                + "<|tool_calls_end|>"
            ),
            prompt="{{ '<think>' if thinking else '</think>' }}",
            tools="",
        ),
        plain=_THINK,
        special=_DEEPSEEK,
    ),
}


_GRANITE = (
    "{{ 'Answer in <think></think> and <response></response>.' if thinking }}"
    "{{ 'List calls after <|tool_call|>. ' + tools | tojson if tools }}"
)
_KIMI = "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
_INVOKE = (
    '<invoke name="{{ f.name }}">\n{% for key, value in f.arguments | items %}'
    '<parameter name="{{ key }}">{{ value }}</parameter>\n{% endfor %}</invoke>\n'
)
UNPUBLISHED = {
    "granite3_2": _template("", tools="{{ \"Answer after 'Here is my response:'.\" if thinking }}"),
    "granite3_3": _template("", tools=_GRANITE),
    "kimi_k2": _template(
        "<|tool_calls_section_begin|>" + _each(_KIMI) + "<|tool_calls_section_end|>", result="{{ m.tool_call_id }} "
    ),
    "minimax_m2": _template("<minimax:tool_call>\n" + _each(_INVOKE) + "</minimax:tool_call>", prompt="<think>\n"),
    "smollm3": _template(
        "",
        tools="{{ xml_tools | tojson + ' Call as <tool_call>\\n{}\\n</tool_call>' if xml_tools }}",
        prompt="{{ '<think>\\n\\n</think>\\n' if enable_thinking is false }}",
    ),
}
"""Our own, for the families whose real templates are in no installed package."""


def family_named(name):
    if name in TEMPLATES:
        return TEMPLATES[name]
    return as_family(UNPUBLISHED[name]) if name in UNPUBLISHED else published(name)


@cache
def published(name):
    """A real template, from the files of the trl package. Llama 4's is in transformers' source."""
    if name == "llama4":
        path = distribution("transformers").locate_file("transformers/models/llama4/processing_llama4.py")
        return as_family(ast.literal_eval(re.search("^chat_template = (.*)", path.read_text("utf-8"), re.M)[1]))
    return as_family(Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text("utf-8"))


_TAG_NAMES = "think", "tool_call", "tool_response", "arg_key", "arg_value", "minimax:tool_call"
_WRITTEN_BY_THE_MODEL = {
    "<|/tool|>": ("<|tool_call|>", "<|/tool_call|>"),
    "<|channel|>": ("<|constrain|>",),
    "<|python_start|>": ("<|eom|>",),
}
"""Tokens that a family has, though its template never writes them, by one that it does write."""


def as_family(template):
    """With the control tokens that it writes. As in real tokenizers, some of them are not flagged special."""
    special = re.findall(r'<\|/?[\w."]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>', template)
    special += [token for sign, tokens in _WRITTEN_BY_THE_MODEL.items() if sign in template for token in tokens]
    if re.search(r"<\|'\s*[+~]", template):
        special += [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
    plain = re.findall("<\uff5c[\\w\u2581]+\uff5c>", template)
    # Granite's tags for reasoning are plain text.
    names = _TAG_NAMES if "<response></response>" not in template else ()
    plain += [tag for name in names if any(tag in template for tag in _pair(name)) for tag in _pair(name)]
    return Family(template, tuple(dict.fromkeys(plain)), tuple(dict.fromkeys(special)))


def _pair(name):
    return f"<{name}>", f"</{name}>"
