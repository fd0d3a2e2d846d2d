"""Guesses what a request's grammar leaves no choice about, such as the keys of a schema."""

from collections.abc import Sequence

from forerun.speculation.draft import ROOT, Draft
from forerun.speculation.policy.calibration import PendingEstimates
from forerun.speculation.policy.controller import Controller
from forerun.speculation.proposers.base import Proposer

_FORCED_TOKEN_CHANCE = 0.99


class GrammarProposer(Proposer):
    def __init__(self) -> None:
        super().__init__("grammar", PendingEstimates())

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        for draft in drafts:
            grammar, node = draft.sequence.sampler.grammar, ROOT
            for token in grammar.forced() if grammar else ():
                if draft.can_extend(node):
                    node = draft.add(node, token, self.name, _FORCED_TOKEN_CHANCE)
