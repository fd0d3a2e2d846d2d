"""Counts of draft tokens, for one request or for a whole engine."""

from collections import Counter
from dataclasses import dataclass, field

from forerun.speculation.draft import ROOT, Draft


@dataclass
class AcceptanceCounts:
    """How many draft tokens were verified and accepted, by position and by drafter."""

    drafts: int = 0  # rounds with a guess
    # By position in a draft: rounds with a guess there, and rounds that accepted one.
    drafted_at: Counter[int] = field(default_factory=Counter)
    accepted_at: Counter[int] = field(default_factory=Counter)
    # Tokens, by the drafter that guessed them first.
    drafted_by: Counter[str] = field(default_factory=Counter)
    accepted_by: Counter[str] = field(default_factory=Counter)
    # Draft tokens from the caller's prediction: those verified, and those accepted.
    predicted: int = 0
    predicted_accepted: int = 0

    def add(self, draft: Draft, accepted: list[int]) -> None:
        """Counts one round's draft. `accepted` lists the nodes whose tokens were committed."""
        verified = [node for node in draft.rows if node != ROOT]
        if not verified:
            return
        self.drafts += 1
        self.drafted_at.update(range(max(draft.depths[node] for node in verified)))
        self.accepted_at.update(range(len(accepted)))
        self.drafted_by.update(draft.origins[node] for node in verified)
        self.accepted_by.update(draft.origins[node] for node in accepted)
        self.predicted += len(draft.predicted.intersection(verified))
        self.predicted_accepted += len(draft.predicted.intersection(accepted))
