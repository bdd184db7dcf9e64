"""Which proposers each value of --speculate stands for."""

from midspan.services.edge.core.proposer import Proposer
from midspan.services.edge.spec_decode.ngram import NgramProposer


def select_proposers(speculate: str, model: Proposer | None) -> list[Proposer]:
    """`model` is the draft model or the MTP layer, if the edge holds one."""
    proposers: list[Proposer] = []
    if speculate in ("auto", "ngram"):
        proposers.append(NgramProposer())
    if model and speculate in ("auto", "draft", "mtp"):
        proposers.append(model)
    return proposers
