"""The curious cloud. It has the public weights, the codec and the captured hidden states, but never a true token."""

from typing import NamedTuple

import torch

from midspan.audit.search import Search
from midspan.audit.stage import Stage
from midspan.audit.victim import Capture


class Recovered(NamedTuple):
    """The token ids that each attack arrives at."""

    direct: torch.Tensor
    """Without the search: a prompt is read from the lookup table, and an answer from the public tail."""
    searched: torch.Tensor


def read_prompt(search: Search, tail: Stage, capture: Capture, bos_id: int, count: int) -> Recovered:
    """Recovers the `count` tokens after the first."""
    received = capture.received[: count + 1]
    # The cloud's own output says what the model expects next, given the true text so far.
    prior = tail.run(capture.returned[:count]).log_softmax(1)
    looked_up = search.lookup.read(received[1:])
    return Recovered(looked_up, search.read(received, prior, torch.tensor([bos_id])))


def read_answer(search: Search, tail: Stage, capture: Capture, prompt: torch.Tensor) -> Recovered:
    """Call it after `read_prompt`, whose KV the tail still holds. `prompt` is what that recovered, with BOS."""
    start = len(prompt) - 1
    prior = tail.run(capture.returned[start:], start).log_softmax(1)
    likeliest = prior.argmax(1)
    searched = search.read(capture.received, prior[:-1], prompt)
    # The last token never reaches the cloud, so the search has nothing to match it with.
    return Recovered(likeliest, torch.cat([searched, likeliest[-1:]]))
