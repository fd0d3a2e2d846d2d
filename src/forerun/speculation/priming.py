"""How much a draft model may read, since a short answer cannot repay a long prompt."""

from forerun.backends.base import CHUNK_TOKENS
from forerun.speculation.controller import Controller
from forerun.speculation.draft import Text
from forerun.speculation.draft_model import DraftModel

SMALLEST_WINDOW = 48
# Reading may take one plain round, and these shares of the time spent on prompt and answer.
_PROMPT_SHARE, _ANSWER_SHARE = 0.02, 0.1
# A wider window is read from scratch, so it must be this much wider to be worth it.
_WIDENING = 3


def reading_seconds(model: DraftModel, tokens: float) -> float:
    return tokens * model.costs.seconds(CHUNK_TOKENS) / CHUNK_TOKENS


def prime(model: DraftModel, text: Text, controller: Controller, probing: bool) -> bool:
    """Chooses the model's window on the text. False if it cannot afford to catch up yet."""
    model.meet(text)
    length, backlog = len(text.tokens), model.backlog(text)
    if probing:
        if backlog > SMALLEST_WINDOW:
            model.restart(text, SMALLEST_WINDOW)
        return True
    visible = model.visible(text)
    started = backlog < visible
    if started and backlog <= SMALLEST_WINDOW and visible == length:
        return True

    prompt_tokens = text.prompt_length - text.cached
    prompt_seconds = prompt_tokens * controller.costs.seconds(CHUNK_TOKENS) / CHUNK_TOKENS
    answer_rounds = 1 + _ANSWER_SHARE * (length - text.prompt_length)
    budget = _PROMPT_SHARE * prompt_seconds + answer_rounds * controller.plain_seconds
    affordable = min(int(budget / reading_seconds(model, 1)), length)
    if started and backlog <= max(affordable, SMALLEST_WINDOW) and affordable < _WIDENING * visible:
        return True
    if affordable < min(length, SMALLEST_WINDOW):
        return False
    model.restart(text, affordable)
    return True
