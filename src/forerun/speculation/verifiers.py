"""The lossless verification rules, and the walk down a draft that applies one."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from forerun.backends.pass_result import ByRow, PassResult
from forerun.errors import GenerationError
from forerun.speculation.draft import ROOT, Draft

# Given the draft and node of each row, says which token follows it.
Verifier: TypeAlias = Callable[[Mapping[int, tuple[Draft, int]], PassResult], ByRow[int]]


def coupled(nodes: Mapping[int, tuple[Draft, int]], result: PassResult) -> ByRow[int]:
    """Picks each token as plain decoding would. Guesses play no part, so cannot change the text."""
    ranking = result.rank({row: draft.scorer(node) for row, (draft, node) in nodes.items()}, 1)
    return lambda row: ranking(row)[0][0]


def rejection(nodes: Mapping[int, tuple[Draft, int]], result: PassResult) -> ByRow[int]:
    """Classic rejection sampling. Where no guess was drawn, it just samples from the target."""
    guesses = {
        row: (draft.row_sampler(node), draft.drawn[node])
        for row, (draft, node) in nodes.items()
        if node in draft.drawn
    }
    pick = coupled({row: pair for row, pair in nodes.items() if row not in guesses}, result)
    judged = result.judge(guesses)
    return lambda row: judged(row) if row in guesses else pick(row)


VERIFIERS: dict[str, Verifier] = {"coupled": coupled, "rejection": rejection}


class TruePath(NamedTuple):
    """The path that the target's own tokens take through a draft."""

    successors: dict[int, int]  # the token after each node, from the root down
    error: GenerationError | None  # what cut the path short, if anything


def true_paths(
    verifier: Verifier, root_rows: Mapping[Draft, int], result: PassResult
) -> dict[Draft, TruePath]:
    """Walks each draft from its root, for as long as a selected child holds the target's token."""
    nodes = {
        root + row: (draft, node)
        for draft, root in root_rows.items()
        for node, row in draft.rows.items()
    }
    successor = verifier(nodes, result)

    def walk(draft: Draft, root: int) -> TruePath:
        successors: dict[int, int] = {}
        node: int | None = ROOT
        try:
            while node is not None:
                token = successors[node] = successor(root + draft.rows[node])
                node = (
                    None
                    if token in draft.sequence.end_tokens
                    else draft.selected_child(node, token)
                )
        except GenerationError as error:
            return TruePath(successors, error)
        return TruePath(successors, None)

    return {draft: walk(draft, root) for draft, root in root_rows.items()}
