"""Chooses a request's output filters: reasoning, real values, padding, stop strings, and then tool calls."""

from collections.abc import Sequence

from midspan.services.scheduler.text.formats.reasoning_format import ChannelFormat, Phase, ReasoningFormat
from midspan.services.scheduler.text.formats.registry import tool_formats, tool_markers
from midspan.services.scheduler.text.output.answer_tags import AnswerTagFilter
from midspan.services.scheduler.text.output.channels import ChannelFilter
from midspan.services.scheduler.text.output.filter import Filter, MarkerToken, SilentToken
from midspan.services.scheduler.text.output.padding import PaddingFilter
from midspan.services.scheduler.text.output.processor import OutputProcessor
from midspan.services.scheduler.text.output.reasoning import ReasoningFilter
from midspan.services.scheduler.text.output.stops import StopFilter
from midspan.services.scheduler.text.output.tool_calls import ToolCallFilter
from midspan.services.scheduler.text.template.variables import wants_thinking
from midspan.services.scheduler.text.tokens.detokenizer import Detokenizer
from midspan.services.scheduler.text.tokens.vocabulary import Vocabulary
from midspan.shared.protocol.jobs import Request
from midspan.shared.protocol.messages import Grammar


class OutputFactory:
    def __init__(
        self,
        vocabulary: Vocabulary,
        reasoning: ReasoningFormat | None,
        model_stops: Sequence[str],
        turn_stops: Sequence[str],
    ) -> None:
        """`model_stops` end any answer of this model, and `turn_stops` end one in a chat."""
        self._vocabulary = vocabulary
        self._reasoning = reasoning
        self._model_stops = model_stops
        self._turn_stops = turn_stops
        self._reasoning_tag_ids = vocabulary.ids_of(reasoning.markers) if reasoning else {}
        self._tool_marker_ids = vocabulary.ids_of(tool_markers())

    def create(
        self,
        request: Request,
        prompt: list[int],
        grammar: Grammar | None = None,
        min_tokens: int = 0,
        for_beam: bool = False,
        restoring: Filter | None = None,
    ) -> OutputProcessor:
        """A beam's processor only has to notice a stop string, so it parses no calls, and can be forked."""
        stops = self._stop_strings(request, has_grammar=grammar is not None)
        markers = self._markers(request)
        silent = self._silent_tokens(stops, markers)

        filters = self._reasoning_filters(request, prompt, has_grammar=grammar is not None)
        if restoring:
            filters.append(restoring)
        if grammar and grammar.padding:
            filters.append(PaddingFilter(grammar.padding))
        filters.append(StopFilter(stops, silent))
        if request.offered_tools and not for_beam:
            schemas = {tool.function.name: tool.function.parameters for tool in request.offered_tools}
            filters.append(ToolCallFilter(tool_formats(), schemas, parallel=request.parallel_tool_calls is not False))

        special_events: dict[int, MarkerToken | SilentToken] = {id: MarkerToken(text) for text, id in markers.items()}
        special_events |= {id: SilentToken(text) for text, id in silent.items()}
        return OutputProcessor(Detokenizer(self._vocabulary.tokenizer, prompt), filters, special_events, min_tokens)

    def _reasoning_filters(self, request: Request, prompt: list[int], has_grammar: bool) -> list[Filter]:
        reasoning = self._reasoning
        if not reasoning or not self.parts_reasoning(request, has_grammar):
            return []
        phase = self.first_phase(request, prompt)
        if isinstance(reasoning, ChannelFormat):
            return [ChannelFilter(reasoning, phase)]
        if phase == "answer":
            # GLM's template closes the reasoning, and leaves the line break after the tag to the model.
            is_before_gap = reasoning.gap and self._vocabulary.decode_end(prompt).endswith(reasoning.close)
            return [PaddingFilter("\n")] if is_before_gap and not has_grammar else []
        filters: list[Filter] = [ReasoningFilter(reasoning, phase, reads_spelt_tags=not has_grammar)]
        if reasoning.answer_tags:
            filters.append(AnswerTagFilter(*reasoning.answer_tags))
        return filters

    def parts_reasoning(self, request: Request, has_grammar: bool) -> bool:
        """Whether the model's tags count in this request's answer."""
        if not self._reasoning or not request.messages:
            return False
        return bool(self._reasoning.markers or (wants_thinking(request) and not has_grammar))

    def first_phase(self, request: Request, prompt: list[int]) -> Phase:
        """Whether the model's first token is reasoning. Only a chat has any."""
        if not self._reasoning or not request.messages:
            return "answer"
        prefill = request.messages[-1].content if request.continue_final_message else None
        return self._reasoning.phase_after(self._vocabulary.decode_end(prompt), prefill or "")

    def _stop_strings(self, request: Request, has_grammar: bool) -> list[str]:
        stops = list(request.stop_strings)
        if request.ignore_eos or has_grammar:
            return stops
        stops += self._model_stops
        if request.messages:
            stops += self._turn_stops
        return stops

    def _markers(self, request: Request) -> dict[str, int]:
        """The tokens that have text even if they are special."""
        markers: dict[str, int] = {}
        if request.messages:
            markers |= self._reasoning_tag_ids
        if request.offered_tools:
            markers |= self._tool_marker_ids
        return markers

    def _silent_tokens(self, stops: list[str], markers: dict[str, int]) -> dict[str, int]:
        """The other special tokens that the stop strings spell."""
        if not stops:
            return {}
        joined = "\0".join(stops)
        return {text: id for text, id in self._vocabulary.special.items() if text in joined and text not in markers}
