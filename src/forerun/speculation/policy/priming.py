"""How much of a prompt a draft model may prefill, since a short answer cannot repay a long one."""

from forerun.backends.base import CHUNK_TOKENS
from forerun.speculation.draft import Draft, TokenSequence
from forerun.speculation.policy.controller import Controller
from forerun.speculation.policy.costs import CostModel
from forerun.speculation.runners.draft_runner import DraftRunner

SMALLEST_WINDOW = 48
# Prefill may take one plain round, and these shares of the time spent on prompt and answer.
_PROMPT_SHARE, _ANSWER_SHARE = 0.02, 0.1
# Nor may it take more than this share of what the rest of the answer is expected to gain by it.
_STAKE, _TYPICAL_ANSWER = 0.5, 64
# So few tokens ride in the first pass of a round at next to no cost.
_KEEPING_UP = 8
# A wider window is read from scratch, so it must be this much wider to be worth it.
_WIDENING = 3
# Little can be left out of a short text, so it gets more of the answer's time until it is whole.
# In replays that was 4% faster on short prompts, and 3% slower on long ones.
_SHORT_TEXT, _SHORT_TEXT_SHARE = 256, 0.3
# With so many tokens a round, lookup carries the answer, and few rounds are left to gain in.
_COPYING = 4


def prefill_seconds(costs: CostModel, tokens: float) -> float:
    return tokens * costs.seconds(CHUNK_TOKENS) / CHUNK_TOKENS


def prime_for_probe(model: DraftRunner, sequence: TokenSequence) -> None:
    model.meet(sequence)
    if model.backlog(sequence) > SMALLEST_WINDOW:
        model.restart(sequence, SMALLEST_WINDOW)


def prime(model: DraftRunner, draft: Draft, controller: Controller, profit: float) -> bool:
    """Chooses the model's window on the sequence. False if it cannot afford to catch up yet.

    `profit` is the tokens that the model is expected to gain for this sequence in each round.
    """
    sequence = draft.sequence
    model.meet(sequence)
    length, backlog, visible = (
        len(sequence.tokens),
        model.backlog(sequence),
        model.visible(sequence),
    )
    answered, token_seconds = length - sequence.prompt_length, prefill_seconds(model.costs, 1)
    rounds_left = min(draft.tokens_left, _TYPICAL_ANSWER + answered)
    repayable = int(_STAKE * profit * rounds_left / controller.price / token_seconds) + _KEEPING_UP
    if min(backlog, SMALLEST_WINDOW) > repayable:
        return False
    started = backlog < visible
    if started and backlog <= SMALLEST_WINDOW and visible == length:
        return True

    # Earlier messages help too little to be read before the answer has proved long.
    fresh = sequence.prompt_length - max(sequence.cached, sequence.last_message)
    prompt_seconds = prefill_seconds(controller.costs, fresh)
    round_seconds = controller.plain_seconds / controller.requests
    copying = max(sum(draft.values()), controller.tokens_a_round) > _COPYING
    short = length <= _SHORT_TEXT and not copying
    share, wider = (_SHORT_TEXT_SHARE, length) if short else (_ANSWER_SHARE, _WIDENING * visible)
    budget = _PROMPT_SHARE * prompt_seconds + (1 + share * answered) * round_seconds
    affordable = min(int(budget / token_seconds), repayable, length)
    if started and backlog <= max(affordable, SMALLEST_WINDOW) and affordable < wider:
        return True
    if affordable < min(length, SMALLEST_WINDOW):
        return False
    model.restart(sequence, affordable)
    return True
