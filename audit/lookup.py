"""The table attack: a state is compared with every token's own, all positions at once."""

import re
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from torch.nn import functional

from midspan.audit.stage import Stage
from midspan.kernels.ops import Backend
from midspan.shared.models.config import ModelConfig
from midspan.shared.models.families import Model

CONTEXT = "user\nHere is a note. It says:"
"""The table's tokens follow it, since a sequence's first rows are like no others."""
TABLE_LAYERS = 1
"""A layer costs a pass over the vocabulary, and a fitted map carries this one to any depth about as well."""
DRILL_TOKENS, MIN_DRILLS = 128, 32
RIDGE = SHRINKAGE = 0.05


def _unit(rows: torch.Tensor) -> torch.Tensor:
    return functional.normalize(rows.float(), dim=-1)


class Lookup:
    """Fitted to `states` of known `tokens`: a linear map from the table, and a metric that plays down what it misses.

    What it misses is the context's share of a state, and the wire's noise.
    """

    def __init__(self, table: torch.Tensor, tokens: torch.Tensor, states: torch.Tensor) -> None:
        table, states = _unit(table), _unit(states)
        table -= table[tokens].mean(0)
        self._mean, known = states.mean(0), table[tokens]
        mapping = torch.linalg.solve(_steadied(known.T @ known, RIDGE), known.T @ (states - self._mean))
        missed = states - self._mean - known @ mapping
        self._whitening = torch.linalg.inv(torch.linalg.cholesky(_steadied(missed.T @ missed, SHRINKAGE))).T
        self._table = _unit(table @ (mapping @ self._whitening))

    def place(self, states: torch.Tensor) -> torch.Tensor:
        """In the space where angles tell tokens apart."""
        points: torch.Tensor = (_unit(states) - self._mean) @ self._whitening
        return points

    def scores(self, points: torch.Tensor) -> torch.Tensor:
        """For each token, in standard deviations over the vocabulary."""
        scores = points @ self._table.T
        return scores.div_(scores.std(1, keepdim=True))

    def read(self, states: torch.Tensor) -> torch.Tensor:
        return self.scores(self.place(states)).argmax(1)


def _steadied(gram: torch.Tensor, share: float) -> torch.Tensor:
    return gram + torch.diag(share * gram.diag() + 1e-6)


class Rehearsal:
    """What the cloud works out beforehand from the public weights: the table, and the states of texts of its own."""

    def __init__(self, backend: Backend, model: Model, config: ModelConfig, tokenizer: Tokenizer, opening: int) -> None:
        self._backend, self._model, self._depth = backend, model, 0
        self._drills = _drills(config, tokenizer, opening)
        embed = Stage(backend, [model.embed()], DRILL_TOKENS)
        self._context = embed.run(torch.tensor([opening, *tokenizer.encode(CONTEXT, add_special_tokens=False).ids]))
        self._table = embed.run(torch.arange(config.vocab_size))
        self._states = [embed.run(drill) for drill in self._drills]

    def deepen(self, depth: int) -> None:
        assert depth >= self._depth
        for layer in range(self._depth, depth):
            stage = Stage(self._backend, self._model.layers(range(layer, layer + 1)), DRILL_TOKENS)
            self._states = [stage.run(rows) for rows in self._states]
            if layer < TABLE_LAYERS:
                self._context = stage.run(self._context)
                self._table = stage.try_out(self._table, [len(self._context)] * len(self._table))
        self._depth = depth

    def lookup(self, wire: Callable[[torch.Tensor], torch.Tensor]) -> Lookup:
        return Lookup(self._table, self._drills[:, 1:].flatten(), torch.cat([wire(rows)[1:] for rows in self._states]))


def _drills(config: ModelConfig, tokenizer: Tokenizer, opening: int) -> torch.Tensor:
    """Passages of Python's language reference. Half the tokens are random, or the map would know few of them."""
    count = max(MIN_DRILLS, 4 * config.hidden_size // DRILL_TOKENS)
    words = [word for name in sorted(topics) for word in topics[name].split() if re.search(r"\w", word)]
    passages = (" ".join(words[len(words) * index // (count + 1) :][:DRILL_TOKENS]) for index in range(count))
    prose = torch.tensor([tokenizer.encode(text, add_special_tokens=False).ids[:DRILL_TOKENS] for text in passages])
    coin, pick = torch.rand(2, *prose.shape, generator=torch.Generator().manual_seed(0))
    drills = torch.where(coin < 0.5, prose, (config.vocab_size * pick.square()).long())
    drills[:, 0] = opening
    return drills
