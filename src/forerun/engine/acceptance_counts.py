"""Counts of guesses, for one request or for all of an engine's."""

from collections import Counter
from dataclasses import dataclass, field

from forerun.speculation.draft import ROOT, Draft


@dataclass
class AcceptanceCounts:
    """How many guesses were checked and accepted, by position and by drafter."""

    drafts: int = 0  # rounds with a guess
    # By position in a block: rounds with a guess there, and rounds that accepted one.
    drafted_at: Counter[int] = field(default_factory=Counter)
    accepted_at: Counter[int] = field(default_factory=Counter)
    # Tokens, by the drafter that guessed them first.
    drafted_by: Counter[str] = field(default_factory=Counter)
    accepted_by: Counter[str] = field(default_factory=Counter)
    # Tokens that came from the caller's prediction.
    predicted: int = 0
    predicted_well: int = 0

    def add(self, draft: Draft, accepted: list[int]) -> None:
        """`accepted` lists the nodes whose tokens were committed."""
        checked = [node for node in draft.rows if node != ROOT]
        if not checked:
            return
        self.drafts += 1
        self.drafted_at.update(range(max(draft.depths[node] for node in checked)))
        self.accepted_at.update(range(len(accepted)))
        self.drafted_by.update(draft.origins[node] for node in checked)
        self.accepted_by.update(draft.origins[node] for node in accepted)
        self.predicted += len(draft.predicted.intersection(checked))
        self.predicted_well += len(draft.predicted.intersection(accepted))
