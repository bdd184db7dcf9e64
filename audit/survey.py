"""Sets the attacker on the victim at each split and wire, and scores what it reads."""

from collections.abc import Iterator, Sequence

import torch
from tokenizers import Tokenizer

from midspan.audit.attacker import read_answer, read_prompt
from midspan.audit.lookup import Rehearsal
from midspan.audit.report import Finding
from midspan.audit.search import Search
from midspan.audit.stage import Stage
from midspan.audit.victim import Victim
from midspan.shared.link.encoding import BITS
from midspan.shared.loader.weights import Weights
from midspan.shared.models.families import build_model
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.runner.backends import open_backend
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.private_layers import edge_weights

DEPTHS = 0, 1, 2, 4, 8
LONGEST_TOKEN = 256
"""In characters. No more of a large file is tokenized than could be used."""


class Survey:
    """Making one checks the input, and computes nothing."""

    def __init__(
        self,
        deployment: Deployment,
        text: str,
        tokens: int,
        new_tokens: int,
        depths: Sequence[int] | None,
        wires: Sequence[str],
    ) -> None:
        settings, config = deployment.settings, deployment.config
        self._deployment, self._new_tokens, most = deployment, new_tokens, config.num_hidden_layers - 1
        self.private = bool(settings.edge_model or settings.edge_adapter)
        if depths is None:  # Private layers were trained for one split.
            depths = [] if self.private else [depth for depth in DEPTHS if depth <= most]
        if max(depths, default=0) > most:
            raise MidspanError(f"--depths {max(depths)} leaves the cloud none of the model's {most + 1} layers")
        self.splits = sorted({settings.edge_layers, *((depth, min(depth, most - depth)) for depth in depths)})
        self.wires = [wire for wire in BITS if wire in (*wires, settings.wire)]
        self._tokenizer = _tokenizer(deployment)
        ids = self._tokenizer.encode(text[: (tokens + 1) * LONGEST_TOKEN], add_special_tokens=False).ids
        self.text, self.cut = torch.tensor(ids[:tokens]), len(ids) > tokens
        if not ids:
            raise MidspanError("the model's tokenizer finds no tokens in the text")
        if (length := 1 + len(self.text) + new_tokens) > config.max_position_embeddings:
            raise MidspanError(
                f"the text and an answer take {length} tokens, and the model holds {config.max_position_embeddings}; "
                "lower --tokens or --new-tokens"
            )
        # Every chat opens with its template's first token, so the cloud knows that one.
        opening = deployment.checkpoint.config.get("bos_token_id")
        self._opening = opening if isinstance(opening, int) and 0 <= opening < config.vocab_size else 0
        self._public = build_model(config, Weights(deployment.checkpoint))
        self._own = {split: build_model(config, edge_weights(self._at(split))) for split in self.splits}

    def _at(self, split: tuple[int, int]) -> Deployment:
        return Deployment(self._deployment.settings.model_copy(update={"edge_layers": split}))

    def run(self, budget: int) -> Iterator[Finding]:
        settings, config, public = self._deployment.settings, self._deployment.config, self._public
        dtype, opening = getattr(torch, self._deployment.dtype), torch.tensor([self._opening])
        cloud = open_backend(settings, dtype, cached=False)
        # A back end knows weights by name, so private ones need their own.
        edge = open_backend(settings, dtype, cached=False) if self.private else cloud
        rehearsal = Rehearsal(cloud, public, config, self._tokenizer, self._opening)
        length = 1 + len(self.text) + self._new_tokens
        for split in self.splits:
            deployment = self._at(split)
            victim = Victim(deployment, (edge, self._own[split]), (cloud, public), length)
            head, tail = (
                Stage(cloud, ops, length) for ops in (public.head(deployment.head), public.tail(deployment.tail))
            )
            rehearsal.deepen(split[0])
            for wire in self.wires:
                up, down = victim.wires(BITS[wire])
                answers = victim.answer(torch.cat([opening, self.text]), self._new_tokens, (up, down))
                search = Search(head, rehearsal.lookup(up), up, budget)
                prompt = read_prompt(search, tail, answers[0].capture, self._opening, len(self.text))
                shares = [_share(guess, self.text) for guess in prompt]
                for answer in answers:
                    reading = read_answer(search, tail, answer.capture, torch.cat([opening, prompt.searched]))
                    shares += [_share(guess, answer.tokens) for guess in reading]
                yield Finding(
                    split,
                    wire,
                    split == settings.edge_layers and settings.wire in ("auto", wire),
                    self._tokenizer.decode(prompt.searched.tolist(), skip_special_tokens=False),
                    *shares,
                )


def _share(guess: torch.Tensor, truth: torch.Tensor) -> float:
    return int((guess == truth).sum()) / len(truth)


def _tokenizer(deployment: Deployment) -> Tokenizer:
    file = deployment.checkpoint.file("tokenizer.json")
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # It raises nothing narrower.
        raise MidspanError(f"cannot read {file}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
