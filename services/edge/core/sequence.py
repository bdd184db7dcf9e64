"""A sequence as the edge has it: confirmed tokens, then draft tokens, and how verification moves the border."""

from midspan.kernels.batch import Chunk
from midspan.kernels.sampling import BROKEN
from midspan.services.edge.core.draft_tree import Node
from midspan.services.edge.core.guide import MAX_RETOKENIZED_TOKENS, Guide, shared_length
from midspan.services.edge.core.sequence_parts import ChunksInFlight, Drafts, DraftToken, KVState, OutputState
from midspan.services.edge.core.thinking import Thinking
from midspan.shared.protocol.messages import Admission, Edit, Ending, HeldTokens


class Sequence:
    def __init__(self, handle: int, admission: Admission) -> None:
        self.handle = handle
        self.admission = admission
        self.tokens: list[int] = []
        self.confirmed = admission.known
        """The tokens from here on are draft tokens, or forced by them."""
        self.kv = KVState(stable=admission.cached, written=admission.cached, computed=admission.cached)
        self.in_flight = ChunksInFlight()
        self.drafts = Drafts()
        held = admission.held
        reported = admission.known - len(held.tokens)
        self.output = OutputState(reported, reported + held.final, reported, held.after_forced)
        self.guide: Guide | None = None
        self.thinking = Thinking(admission.thinking, admission.prompt) if admission.thinking else None
        self.jumps = admission.grammar is not None and admission.grammar.jumps
        self.defers_logprobs = self.jumps and admission.output_spec is not None
        """A forced token has no logits until the row before it has run, so it is reported a step later."""
        self.ready = False
        """Its tokens and its grammar have come."""
        self.has_sampled = False
        self.end: Ending | None = None
        self.ended = False
        """Its end has been reported, or the scheduler has dropped it."""

    # What it needs computed.

    @property
    def pending(self) -> int:
        """How many rows a step could take now."""
        if not self.ready:
            return 0
        kv = self.kv
        end = len(self.tokens)
        # This runs a few times for each token, and `min` would be most of its cost.
        if end > kv.limit or end >= self.admission.max_length:
            end = min(end, kv.limit, self.admission.max_length - 1)
        if self.end:
            # Only logprobs are left to compute, and the last token's row predicts none.
            end = min(end, self.confirmed - 1)
        return end - kv.computed

    @property
    def has_rows(self) -> bool:
        """Whether a step could take any now, of the trunk or of a branch."""
        tree = self.drafts.tree
        return self.pending > 0 or bool(tree and tree.to_send)

    def next_chunk(self, rows: int) -> Chunk:
        """Counts these rows as computed."""
        kv = self.kv
        start = kv.computed
        sampled = rows
        if start + 1 < self.confirmed:
            sampled = max(0, min(rows, start + rows + 1 - self._first_sampled()))
        kv.computed = start + rows
        self.in_flight.live += 1
        return Chunk(start, rows, sampled, kv.blocks)

    def _first_sampled(self) -> int:
        """The first position whose logits are needed."""
        admission = self.admission
        if admission.unscored and self.kv.computed + 1 < admission.prompt:
            return admission.prompt - admission.unscored
        return self.output.reported if self.defers_logprobs else self.confirmed

    def begin(self) -> None:
        """Makes it ready, if its tokens and its grammar have come."""
        admission = self.admission
        if self.ready or len(self.tokens) < admission.known or (admission.grammar and not self.guide):
            return
        self.ready = True
        if self.guide and self.jumps and admission.known == admission.prompt:
            self._force_beginning(self.guide)
        if admission.held.final:
            self._notice_end()

    def _force_beginning(self, guide: Guide) -> None:
        output = self.output
        jump = guide.jump(self.tokens, self.confirmed, [], output.settled, False)
        forced = [token for token in jump.tokens if token not in self.admission.stop_token_ids]
        # One token is always left to sample, so that a step ends the sequence.
        forced = forced[: self.admission.max_length - 1 - self.confirmed]
        self.tokens += forced
        self.confirmed = len(self.tokens)
        output.forced = len(forced)
        output.after_forced = jump.after_forced
        output.settled = max(output.settled, self.confirmed - MAX_RETOKENIZED_TOKENS)

    # Drafting.

    def tokens_through(self, node: Node) -> list[int]:
        """All the tokens, if a node of its tree is accepted."""
        drafted = [token for one in node.lineage(self.confirmed) for token in one.tokens]
        return self.tokens[: self.confirmed] + drafted

    def drafted_tokens(self, context: list[int], token: int) -> list[int] | None:
        """The token and what a grammar would then force. None if no draft token could follow it."""
        stops = self.admission.stop_token_ids
        if token in stops:
            return None
        if not (self.guide and self.jumps):
            return [token]
        position = len(context)
        settled = max(self.output.settled, position - MAX_RETOKENIZED_TOKENS)
        jump = self.guide.jump(context, position, [token], settled, False)
        # Rows that are already on their way cannot be retokenized, and nothing follows the end.
        if jump.first < position or jump.tokens[0] != token or jump.tokens[-1] in stops:
            return None
        return jump.tokens

    def add_draft(self, draft: DraftToken) -> None:
        """Extends the trunk."""
        new = self.drafted_tokens(self.tokens, draft.token)
        self.drafts.blocked = new is None
        if draft.token not in self.admission.stop_token_ids:
            self.tokens += new or [draft.token]
            self.drafts.unverified.append(draft)

    # Verification.

    def verify(self, chunk: Chunk, sampled: list[int]) -> None:
        """Takes a live chunk's sampled tokens in order, for as long as their rows stood on the right tokens."""
        in_flight = self.in_flight
        generation = in_flight.generation
        end = chunk.start + chunk.rows
        self.kv.written = end
        self.output.predicted = end + 1
        in_flight.live -= 1
        for position, token in enumerate(sampled, end + 1 - len(sampled)):
            if token == BROKEN and position <= self.confirmed:
                self.end = "broken"
            elif position == self.confirmed and not self.end:
                self.confirm(token)
            if self.end == "broken" or in_flight.generation != generation:
                break

    def verify_branch(self, node: Node, sampled: int) -> None:
        """Counts if the node has just been accepted. Its KV is in no block, so its rows run again in the trunk."""
        tree = self.drafts.tree
        if tree and node is tree.root and not self.end and sampled != BROKEN:
            self.confirm(sampled)

    def confirm(self, token: int) -> None:
        self.has_sampled = True
        if self.guide or self.drafts.tree or len(self.tokens) > self.confirmed:
            self._reconcile(token)
        else:
            self.tokens.append(token)
            self.confirmed += 1
        if not self.drafts.unverified:
            self.drafts.blocked = False
        self._notice_end()
        settled = self.confirmed - MAX_RETOKENIZED_TOKENS if self.jumps and not self.end else self.confirmed
        if settled > self.output.settled:
            self.output.settled = settled

    def _notice_end(self) -> None:
        if self.tokens[self.confirmed - 1] in self.admission.stop_token_ids:
            self.end = "stop"
        elif self.confirmed >= self.admission.max_length:
            self.end = "length"

    def _reconcile(self, token: int) -> None:
        """Confirms the token and what a grammar then forces, and keeps the draft tokens that still hold."""
        unverified = self.drafts.unverified
        on_trunk = False
        if unverified:
            draft = unverified.popleft()
            on_trunk = draft.token == token
            self.drafts.verified.append((draft, on_trunk))
        first, new = self._jump_forward(token)
        if tree := self.drafts.tree:
            root = tree.advance(token, first, new)
            tree.accepted += bool(root.sent) and not on_trunk
        self.confirmed = first + len(new)
        same = first + shared_length(self.tokens[first : self.confirmed], new)
        next_draft = unverified[0].position if unverified else len(self.tokens)
        if same < self.confirmed or next_draft != self.confirmed:
            self._roll_back(same, new[same - first :])

    def _jump_forward(self, token: int) -> tuple[int, list[int]]:
        """A position, and the tokens from there on, if `token` follows the confirmed ones."""
        stops = self.admission.stop_token_ids
        if not (self.guide and self.jumps) or token in stops:
            return self.confirmed, [token]
        output = self.output
        jump = self.guide.jump(self.tokens, self.confirmed, [token], output.settled, output.after_forced)
        new = jump.tokens[: self.admission.max_length - jump.first]
        first_stop = next((index for index, one in enumerate(new) if one in stops), len(new))
        new = new[: first_stop + 1]
        output.after_forced = jump.after_forced
        output.forced += max(0, jump.first + len(new) - self.confirmed - 1)
        return jump.first, new

    def _roll_back(self, keep: int, tokens: list[int]) -> None:
        self.tokens[keep:] = tokens
        self.drafts.roll_back(keep)
        self.output.predicted = min(self.output.predicted, keep + 1)
        # The last confirmed token must be in a live step or still to come, since its row gives the next token.
        valid = min(keep, self.confirmed - 1)
        if valid < self.kv.computed:
            self.kv.roll_back(valid)
            self.in_flight.void()

    # Reporting.

    def report(self) -> Edit:
        """What has changed for the scheduler since the last report."""
        output = self.output
        final = output.settled
        written = min(self.kv.written, final)
        end = self.end
        if self.defers_logprobs and end != "broken":
            final = max(output.reported, min(final, output.predicted))
            # After a fault it starts from `written`, and needs the logits of its first unreported token again.
            written = min(written, final - 1)
            if final < self.confirmed:
                end = None
        edit = Edit(self.handle, written, output.reported, self.tokens[output.reported : final], end)
        if self.guide and self.guide.problem:
            edit.end = "refused"
            edit.problem = self.guide.problem
        if self.jumps:
            edit.held = HeldTokens(self.tokens[final : self.confirmed], output.settled - final, output.after_forced)
            edit.forced = output.forced
            output.forced = 0
        if verified := self.drafts.verified:
            edit.drafted = len(verified)
            edit.accepted = sum(accepted for _, accepted in verified)
            verified.clear()
        if tree := self.drafts.tree:
            edit.drafted += tree.accepted
            edit.accepted += tree.accepted
            tree.accepted = 0
        output.reported = final
        self.kv.stable = written
        self.ended = edit.end is not None
        return edit
