"""Selects the best guesses of all running requests, at the controller's prices."""

from collections.abc import Sequence

from forerun.speculation.draft import Draft
from forerun.speculation.policy.controller import Controller


class Selection:
    """The guesses that are worth verifying, from all drafts of a round.

    The best tree of n nodes is the n of highest value, since no child outranks its parent.
    """

    def __init__(self, drafts: Sequence[Draft], controller: Controller) -> None:
        self.values = {draft: draft.values() for draft in drafts}
        self.chosen = {draft: draft.drawn_nodes() for draft in drafts}
        offers: list[tuple[float, int, Draft]] = []
        for draft, values in self.values.items():
            forced = self.chosen[draft]
            optional = [node for node in range(1, len(values)) if node not in forced]
            optional.sort(key=values.__getitem__, reverse=True)
            offers += [
                (values[node], node, draft) for node in optional[: draft.max_selected - len(forced)]
            ]
        offers.sort(key=lambda offer: offer[0], reverse=True)
        self.forced = sum(map(len, self.chosen.values()))
        self.plan = controller.plan([value for value, _, _ in offers], self.forced)
        for _, node, draft in offers[: self.plan.guesses]:
            self.chosen[draft].append(node)

    def chosen_values(self) -> list[float]:
        return [self.values[draft][node] for draft, nodes in self.chosen.items() for node in nodes]
