"""What the target is asked: the user's prompts, or prompts that it writes itself."""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from forerun.errors import InputError, PromptTooLong
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams

MOST_TOKENS = 2048  # of a prompt and its answer
ANSWER_TOKENS = 192

_ANSWER = SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0)
# Small models repeat themselves when they are greedy, which teaches little.
_VARIED = replace(_ANSWER, temperature=0.7, top_k=20, top_p=1, min_p=0)
_INVENTING = replace(_VARIED, max_tokens=160, temperature=1, top_k=200)
_HOLD_OUT_EVERY, _MOST_HELD_OUT = 16, 48
# Left to itself, a model nearly always asks for advice or examples. These words steer most of its
# prompts elsewhere, and have it write passages that the answer then draws on.
_OPENINGS = (
    *("",) * 8,
    *("Who", "When", "Where", "Why", "What", "Which", "How", "Is"),
    *("Write", "Explain", "Compare", "Describe", "List", "Imagine", "Write a function"),
    *("Solve this problem:", "A", "If", "There are", "Question:"),
    *("Summarise this report:\n\n", "Shorten this article:\n\n", "Rewrite this text:\n\n"),
    *("Read the passage and answer the question.\n\n", "Extract the facts from this:\n\n"),
    *("Correct this:\n\n", "Translate this:", "In 19", "The"),
)

_log = logging.getLogger("forerun")


class Question(NamedTuple):
    """A prompt for the target.

    With `then`, the model first goes on from `tokens`, and `then` turns that into a prompt.
    """

    number: int
    held_out: bool
    tokens: Sequence[int]
    params: SamplingParams
    then: "Question | None" = None
    answer: Sequence[int] = ()  # the target's, if the user has it already


def _is_held_out(index: int) -> bool:
    return index % _HOLD_OUT_EVERY == 0 and index < _HOLD_OUT_EVERY * _MOST_HELD_OUT


def asked(runtime: Runtime, entries: Sequence[PromptEntry], author: str = "") -> Iterator[Question]:
    """Each prompt once, greedily, and then those that are not held out again and again, sampled.

    Those come first that the model with the fingerprint `author` has answered already.
    """
    # No run gets through more, and tokenising them would take its time.
    some = random.Random(0).sample(entries, min(len(entries), 100_000))
    limit = min(MOST_TOKENS - ANSWER_TOKENS, runtime.target.context - 3)
    tokens = [_tokens(runtime, entry) for entry in some]
    prompts = list(dict.fromkeys(one for one in tokens if 0 < len(one) <= limit))
    if len(prompts) < 2:
        raise InputError(
            f"training needs two or more different prompts of at most {limit} tokens, since some "
            "are held out; add some, or leave out --prompts"
        )
    if too_long := sum(not 0 < len(one) <= limit for one in tokens):
        _log.warning("leaving out %d prompts of more than %d tokens", too_long, limit)

    answers = {
        prompt: ids
        for prompt, entry in zip(tokens, some, strict=True)
        if (ids := _answer(entry, prompt, author, runtime.target.vocabulary))
    }
    if author and (others := sum(bool(entry.answer) for entry in some) - len(answers)):
        _log.warning(
            "%d answers count only as prompts: they repeat a prompt, are too short, or were made "
            "with other files of the model, or with another template",
            others,
        )
    # A held-out prompt is answered anew, since the user's answer may have been sampled.
    firsts = [
        Question(index, held, prompt, _ANSWER, answer=() if held else answers.get(prompt, ()))
        for index, prompt in enumerate(prompts)
        for held in [_is_held_out(index)]
    ]

    def questions() -> Iterator[Question]:
        yield from sorted(firsts, key=lambda question: not question.answer)
        again = enumerate(itertools.cycle(enumerate(prompts)), len(prompts))
        for number, (index, prompt) in again:
            if not _is_held_out(index):
                yield Question(number, False, prompt, replace(_VARIED, seed=number))

    return questions()


def _answer(
    entry: PromptEntry, prompt: Sequence[int], author: str, vocabulary: int
) -> Sequence[int]:
    """Empty unless the target gave it to this very prompt."""
    if not entry.answer or entry.answer[:2] != (author, len(prompt)):
        return ()
    ids = entry.answer.token_ids[: MOST_TOKENS - len(prompt)]
    return ids if len(ids) > 1 and 0 <= min(ids) <= max(ids) < vocabulary else ()


def _tokens(runtime: Runtime, entry: PromptEntry) -> tuple[int, ...]:
    try:
        return tuple(runtime.chat.prompts.tokens(runtime.chat.as_turn(entry.prompt)))
    except PromptTooLong:
        return ()
    except InputError as error:
        raise InputError(f"{entry.place}: {error}") from None


def invented(runtime: Runtime) -> Iterator[Question]:
    """A chat model that is given its template up to the user's turn writes a user's prompt."""
    tokenizer = runtime.model.tokenizer
    template, (before, after) = (
        runtime.chat.encoder.template,
        runtime.chat.encoder.around_a_question(),
    )
    closing = tokenizer.encode(after, add_special_tokens=False)
    blank = [min(runtime.model.end_tokens(), default=0)]
    for number in itertools.count():
        words = random.Random(number).choice(_OPENINGS)
        opening = tokenizer.encode(before + words, add_special_tokens=not template) or blank
        held_out = _is_held_out(number)
        answer = _ANSWER if held_out else replace(_VARIED, seed=number)
        then = Question(number, held_out, closing, answer)
        yield Question(number, held_out, opening, replace(_INVENTING, seed=number), then)
