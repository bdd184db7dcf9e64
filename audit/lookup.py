"""The lookup attack: each hidden state is compared with a table of every token's, for all positions at once."""

import re
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from torch.nn import functional

from midspan.audit.stage import Stage
from midspan.kernels.backend import Backend
from midspan.shared.models.config import ModelConfig
from midspan.shared.models.decoder import Model

CONTEXT = "user\nHere is a note. It says:"
"""The table's tokens are run after this text, since a sequence's first hidden states are unlike any others."""
TABLE_LAYERS = 1
"""Each layer costs a pass over the vocabulary, and a fitted map carries one layer to any depth about as well."""
SAMPLE_TOKENS = 128
MIN_SAMPLES = 32
RIDGE = 0.05
SHRINKAGE = 0.05


class Lookup:
    """Finds the token whose table entry is nearest to a hidden state.

    It is fitted to the `states` [n, hidden] of known `tokens` [n]. Ridge regression maps the `table` [vocab, hidden]
    to them. The residuals, which come from context and the wire's noise, are then whitened so that they count for less.
    """

    def __init__(self, table: torch.Tensor, tokens: torch.Tensor, states: torch.Tensor) -> None:
        table = _normalize(table)
        table -= table[tokens].mean(0)
        inputs = table[tokens]

        states = _normalize(states)
        self._mean = states.mean(0)
        targets = states - self._mean

        mapping = torch.linalg.solve(_regularize(inputs.T @ inputs, RIDGE), inputs.T @ targets)
        residuals = targets - inputs @ mapping
        covariance = _regularize(residuals.T @ residuals, SHRINKAGE)
        self._whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
        self._table = _normalize(table @ (mapping @ self._whitening))

    def whiten(self, states: torch.Tensor) -> torch.Tensor:
        """Maps hidden states to the space where angles tell tokens apart."""
        whitened: torch.Tensor = (_normalize(states) - self._mean) @ self._whitening
        return whitened

    def scores(self, whitened: torch.Tensor) -> torch.Tensor:
        """Returns [rows, vocab], in standard deviations over the vocabulary."""
        scores = whitened @ self._table.T
        return scores.div_(scores.std(1, keepdim=True))

    def read(self, states: torch.Tensor) -> torch.Tensor:
        return self.scores(self.whiten(states)).argmax(1)


class LookupTrainer:
    """What the cloud computes beforehand from the public weights: the table, and the states of its own samples."""

    def __init__(self, backend: Backend, model: Model, config: ModelConfig, tokenizer: Tokenizer, bos_id: int) -> None:
        self._backend = backend
        self._model = model
        self._depth = 0
        self._samples = _training_samples(config, tokenizer, bos_id)
        embed = Stage(backend, [model.embed()], SAMPLE_TOKENS)
        context_ids = [bos_id, *tokenizer.encode(CONTEXT, add_special_tokens=False).ids]
        self._context = embed.run(torch.tensor(context_ids))
        self._table = embed.run(torch.arange(config.vocab_size))
        self._states = [embed.run(sample) for sample in self._samples]

    def advance_to(self, depth: int) -> None:
        """Runs the samples on, until they have passed through `depth` layers."""
        assert depth >= self._depth
        for layer in range(self._depth, depth):
            stage = Stage(self._backend, self._model.layers(range(layer, layer + 1)), SAMPLE_TOKENS)
            self._states = [stage.run(rows) for rows in self._states]
            if layer < TABLE_LAYERS:
                self._context = stage.run(self._context)
                self._table = stage.try_out(self._table, [len(self._context)] * len(self._table))
        self._depth = depth

    def fit(self, wire: Callable[[torch.Tensor], torch.Tensor]) -> Lookup:
        tokens = self._samples[:, 1:].flatten()
        states = torch.cat([wire(rows)[1:] for rows in self._states])
        return Lookup(self._table, tokens, states)


def _normalize(rows: torch.Tensor) -> torch.Tensor:
    return functional.normalize(rows.float(), dim=-1)


def _regularize(gram: torch.Tensor, strength: float) -> torch.Tensor:
    return gram + torch.diag(strength * gram.diag() + 1e-6)


def _training_samples(config: ModelConfig, tokenizer: Tokenizer, bos_id: int) -> torch.Tensor:
    """Returns [samples, SAMPLE_TOKENS] of Python's language reference.

    Half of the tokens are replaced by random ones, or the map would be fitted to a small part of the vocabulary.
    """
    count = max(MIN_SAMPLES, 4 * config.hidden_size // SAMPLE_TOKENS)
    words = [word for name in sorted(topics) for word in topics[name].split() if re.search(r"\w", word)]
    starts = [len(words) * index // (count + 1) for index in range(count)]
    passages = [" ".join(words[start : start + SAMPLE_TOKENS]) for start in starts]
    prose = torch.tensor([tokenizer.encode(text, add_special_tokens=False).ids[:SAMPLE_TOKENS] for text in passages])
    coin, uniform = torch.rand(2, *prose.shape, generator=torch.Generator().manual_seed(0))
    random_ids = (config.vocab_size * uniform.square()).long()
    samples = torch.where(coin < 0.5, prose, random_ids)
    samples[:, 0] = bos_id
    return samples
