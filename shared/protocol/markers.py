"""The marks that model families set around a tool call. The scheduler lets them through, and the gateway reads them."""

TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"  # Qwen
PYTHON_TAG = "<|python_tag|>"  # Llama
TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"  # Mistral


def _deepseek(words: str) -> str:
    bar, gap = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', gap)}{bar}>"


CALLS_BEGIN, CALLS_END = _deepseek("tool calls begin"), _deepseek("tool calls end")
CALL_BEGIN, CALL_END, SEPARATOR = _deepseek("tool call begin"), _deepseek("tool call end"), _deepseek("tool sep")

OPENERS = TOOL_CALL, PYTHON_TAG, TOOL_CALLS, CALLS_BEGIN, CALL_BEGIN
CLOSERS = TOOL_CALL_END, CALL_END, CALLS_END
MARKERS = *OPENERS, *CLOSERS, CALL_ID, ARGS, SEPARATOR
