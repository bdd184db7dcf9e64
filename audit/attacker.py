"""The curious cloud. It has the public weights, the codec and its captures, and never a true token."""

from typing import NamedTuple

import torch

from midspan.audit.search import Search
from midspan.audit.stage import Stage
from midspan.audit.victim import Capture


class Reading(NamedTuple):
    quick: torch.Tensor
    """A prompt by the table, or an answer by the public tail."""
    searched: torch.Tensor


def read_prompt(search: Search, tail: Stage, capture: Capture, opening: int, count: int) -> Reading:
    """The `count` tokens after the opening one."""
    # The cloud's own output says what the model expects next, given the true text so far.
    received, prior = capture.received[: count + 1], tail.run(capture.returned[:count]).log_softmax(1)
    return Reading(search.lookup.read(received[1:]), search.read(received, prior, torch.tensor([opening])))


def read_answer(search: Search, tail: Stage, capture: Capture, prompt: torch.Tensor) -> Reading:
    """`prompt` is what `read_prompt` just made of it, with the opening. The tail still has its KV."""
    start = len(prompt) - 1
    prior = tail.run(capture.returned[start:], start).log_softmax(1)
    likeliest = prior.argmax(1)
    return Reading(likeliest, torch.cat([search.read(capture.received, prior[:-1], prompt), likeliest[-1:]]))
