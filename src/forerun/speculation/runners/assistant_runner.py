"""Runs a draft head that reads the target's KV, and so has none of its own to keep in step."""

from forerun.speculation.draft import Draft, TokenSequence
from forerun.speculation.runners.draft_runner import SelfRunner
from forerun.speculation.runners.head_runner import HeadRunner


class AssistantRunner(SelfRunner, HeadRunner):
    """Feeds the root with the target's last hidden state, and each guess with its parent's."""

    def restart(self, sequence: TokenSequence, window: int) -> None:
        pass

    def begin(self, draft: Draft, nodes: int) -> bool:
        length = self._kv.length(draft.sequence.id)
        self._node_hidden[draft.sequence] = {}
        has_hidden_state = self._hidden.known_from(draft.sequence.id, length) < length
        return has_hidden_state and super().begin(draft, nodes)

    def release(self, sequence: TokenSequence) -> None:
        super().release(sequence)
        self._node_hidden.pop(sequence, None)
