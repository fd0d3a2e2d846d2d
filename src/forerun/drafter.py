"""The public interface for a drafter of your own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DraftRequest:
    """A request that wants draft tokens. You may first see it midway, and not in every round."""

    id: int
    tokens: Sequence[int]  # the prompt, and the answer so far
    prompt_length: int
    max_depth: int  # deeper draft tokens are dropped


@dataclass(frozen=True)
class Proposal:
    """A tree of draft tokens.

    `parents[i]` is an earlier index, or -1 for a token that follows the text; the default is a
    chain. `chances[i]` is a rough chance that token i is right if its parent is. Forerun corrects
    the chances from the acceptance that it observes, and learns them if they are left out.
    """

    tokens: Sequence[int]
    parents: Sequence[int] | None = None
    chances: Sequence[float] | None = None


class Drafter(ABC):
    """The base of your own drafter. Whatever it returns or raises, the output stays the same."""

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> Sequence[Proposal | Sequence[int]]:
        """Returns a draft for each request: a list of next token ids, perhaps empty, or a tree."""

    def commit(self, request_id: int, tokens: Sequence[int]) -> None:  # noqa: B027
        """Called with the tokens that a round added to a request that `propose` has seen."""

    def finish(self, request_id: int) -> None:  # noqa: B027
        """Called when a request ends, or is preempted and so may come to `propose` again."""
