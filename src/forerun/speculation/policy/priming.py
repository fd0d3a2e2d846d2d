"""Limits how much of a prompt a drafter prefills, since a short answer cannot repay a long one."""

from forerun.backends.base import CHUNK_TOKENS
from forerun.speculation.draft import Draft, TokenSequence
from forerun.speculation.policy.controller import Controller
from forerun.speculation.policy.costs import CostModel
from forerun.speculation.runners.draft_runner import DraftRunner

MIN_WINDOW_TOKENS = 48
# A drafter's prefill may take one plain round, plus these shares of the target's time. In replays,
# other budgets were no better (Zen 3), and more of the prompt was within 2% (Zen 5). Prefilling
# long prompts whole was 13% slower (Zen 4).
_PROMPT_SHARE = 0.02
_ANSWER_SHARE = 0.1
# Nor may prefill take more than this share of what it should gain over the rest of the answer.
_MAX_GAIN_SHARE = 0.5
_TYPICAL_ANSWER_TOKENS = (
    64  # an answer is expected to go on for this many tokens plus its length so far
)
_FREE_TOKENS = 8  # a backlog this short rides in the round's first draft pass at almost no cost
_MIN_WIDENING = 3  # a wider window is prefilled from scratch, so must be this many times as wide
# Little can be left out of a short text, so it gets a larger share of the answer's time until the
# drafter sees it all. In replays that was 4% faster on short prompts, and 3% slower on long ones.
_SHORT_TEXT_TOKENS = 256
_SHORT_TEXT_SHARE = 0.3
# Above this rate, lookup carries the answer, and few rounds are left for the drafter to gain in.
_COPYING_TOKENS_PER_ROUND = 4


def prefill_seconds(costs: CostModel, tokens: float) -> float:
    return tokens * costs.seconds(CHUNK_TOKENS) / CHUNK_TOKENS


def prime_for_probe(runner: DraftRunner, sequence: TokenSequence) -> None:
    """Shrinks the drafter's window if need be, so that a probe has little to prefill."""
    runner.track(sequence)
    if runner.backlog(sequence) > MIN_WINDOW_TOKENS:
        runner.restart(sequence, MIN_WINDOW_TOKENS)


def prime(runner: DraftRunner, draft: Draft, controller: Controller, profit: float) -> bool:
    """Chooses the drafter's window on the sequence. Returns False if catching up costs too much.

    `profit` is the tokens that the drafter is expected to gain for this sequence in each round.
    """
    sequence = draft.sequence
    runner.track(sequence)
    length, backlog, visible = (
        len(sequence.tokens),
        runner.backlog(sequence),
        runner.visible(sequence),
    )
    answered, token_seconds = length - sequence.prompt_length, prefill_seconds(runner.costs, 1)
    rounds_left = min(draft.tokens_left, _TYPICAL_ANSWER_TOKENS + answered)
    repayable = (
        int(_MAX_GAIN_SHARE * profit * rounds_left / controller.price / token_seconds)
        + _FREE_TOKENS
    )
    if min(backlog, MIN_WINDOW_TOKENS) > repayable:
        return False
    started = backlog < visible
    if started and backlog <= MIN_WINDOW_TOKENS and visible == length:
        return True

    # Earlier messages help too little to be prefilled before the answer has proved long.
    uncached = sequence.prompt_length - max(sequence.cached, sequence.last_message_start)
    prompt_seconds = prefill_seconds(controller.costs, uncached)
    round_seconds = controller.plain_seconds / controller.requests
    copying = max(sum(draft.values()), controller.tokens_per_round) > _COPYING_TOKENS_PER_ROUND
    short = length <= _SHORT_TEXT_TOKENS and not copying
    share, wider = (
        (_SHORT_TEXT_SHARE, length) if short else (_ANSWER_SHARE, _MIN_WIDENING * visible)
    )
    budget = _PROMPT_SHARE * prompt_seconds + (1 + share * answered) * round_seconds
    affordable = min(int(budget / token_seconds), repayable, length)
    if started and backlog <= max(affordable, MIN_WINDOW_TOKENS) and affordable < wider:
        return True
    if affordable < min(length, MIN_WINDOW_TOKENS):
        return False
    runner.restart(sequence, affordable)
    return True
