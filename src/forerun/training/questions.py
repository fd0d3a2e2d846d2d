"""The prompts that the target answers for training: the user's, or ones that it invents."""

import itertools
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from forerun.errors import InputError, PromptTooLong
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams

_MAX_EXAMPLE_TOKENS = 2048  # a prompt and its answer together
_MAX_ANSWER_TOKENS = 192

_GREEDY = SamplingParams(max_tokens=_MAX_ANSWER_TOKENS, temperature=0)
# Small models repeat themselves when they are greedy, which teaches little.
_SAMPLED = replace(_GREEDY, temperature=0.7, top_k=20, top_p=1, min_p=0)
_INVENTING = replace(_SAMPLED, max_tokens=160, temperature=1, top_k=200)
_HOLD_OUT_EVERY = 16  # prompts
_MAX_HELD_OUT = 48  # prompts
# Left to itself, a model nearly always asks for advice or examples. These words steer most of its
# prompts elsewhere, and have it write passages that the answer then draws on.
_PROMPT_STARTERS = (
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

    With `follow_up`, the target first continues `tokens` to invent a user's message. The tokens of
    `follow_up` then close that turn, and the target answers it.
    """

    number: int
    held_out: bool
    tokens: Sequence[int]
    params: SamplingParams
    follow_up: "Question | None" = None
    answer: Sequence[int] = ()  # the target's answer, if the user supplied it


def _is_held_out(index: int) -> bool:
    return index % _HOLD_OUT_EVERY == 0 and index < _HOLD_OUT_EVERY * _MAX_HELD_OUT


def user_questions(
    runtime: Runtime, entries: Sequence[PromptEntry], fingerprint: str = ""
) -> Iterator[Question]:
    """Yields the user's prompts: each once greedily, then the training ones for ever, sampled.

    Prompts that have an answer from the model with `fingerprint` come first.
    """
    # No run gets through more prompts, and tokenising the rest would waste its time.
    sample = random.Random(0).sample(entries, min(len(entries), 100_000))
    limit = min(_MAX_EXAMPLE_TOKENS - _MAX_ANSWER_TOKENS, runtime.target.context - 3)
    tokens = [_prompt_tokens(runtime, entry) for entry in sample]
    prompts = list(dict.fromkeys(prompt for prompt in tokens if 0 < len(prompt) <= limit))
    if len(prompts) < 2:
        raise InputError(
            f"training needs two or more different prompts of at most {limit} tokens, since some "
            "are held out; add some, or leave out --prompts"
        )
    if too_long := sum(not 0 < len(prompt) <= limit for prompt in tokens):
        _log.warning("leaving out %d prompts of more than %d tokens", too_long, limit)

    answers = {
        prompt: ids
        for prompt, entry in zip(tokens, sample, strict=True)
        if (ids := _supplied_answer(entry, prompt, fingerprint, runtime.target.vocabulary))
    }
    if fingerprint and (others := sum(bool(entry.answer) for entry in sample) - len(answers)):
        _log.warning(
            "%d answers count only as prompts: they repeat a prompt, are too short, or were made "
            "with other files of the model, or with another template",
            others,
        )
    # A held-out prompt is answered anew, since the user's answer may have been sampled.
    first_round = [
        Question(index, held, prompt, _GREEDY, answer=() if held else answers.get(prompt, ()))
        for index, prompt in enumerate(prompts)
        for held in [_is_held_out(index)]
    ]

    def questions() -> Iterator[Question]:
        yield from sorted(first_round, key=lambda question: not question.answer)
        repeats = enumerate(itertools.cycle(enumerate(prompts)), len(prompts))
        for number, (index, prompt) in repeats:
            if not _is_held_out(index):
                yield Question(number, False, prompt, replace(_SAMPLED, seed=number))

    return questions()


def _supplied_answer(
    entry: PromptEntry, prompt: Sequence[int], fingerprint: str, vocabulary: int
) -> Sequence[int]:
    """The entry's answer, if the target gave it to this very prompt. Otherwise empty."""
    if not entry.answer or entry.answer[:2] != (fingerprint, len(prompt)):
        return ()
    ids = entry.answer.token_ids[: _MAX_EXAMPLE_TOKENS - len(prompt)]
    return ids if len(ids) > 1 and 0 <= min(ids) <= max(ids) < vocabulary else ()


def _prompt_tokens(runtime: Runtime, entry: PromptEntry) -> tuple[int, ...]:
    try:
        return tuple(runtime.chat.prompts.tokens(runtime.chat.as_conversation(entry.prompt)))
    except PromptTooLong:
        return ()
    except InputError as error:
        raise InputError(f"{entry.location}: {error}") from None


def invented_questions(
    runtime: Runtime, is_held_out: Callable[[int], bool] = _is_held_out
) -> Iterator[Question]:
    """Yields questions whose prompts the target writes, by continuing its template's user turn."""
    tokenizer = runtime.model.tokenizer
    template, (before, after) = (
        runtime.chat.encoder.template,
        runtime.chat.encoder.text_around_user_message(),
    )
    closing = tokenizer.encode(after, add_special_tokens=False)
    blank = [min(runtime.model.end_tokens(), default=0)]
    for number in itertools.count():
        words = random.Random(number).choice(_PROMPT_STARTERS)
        prefix = tokenizer.encode(before + words, add_special_tokens=not template) or blank
        held_out = is_held_out(number)
        answer = _GREEDY if held_out else replace(_SAMPLED, seed=number)
        follow_up = Question(number, held_out, closing, answer)
        yield Question(number, held_out, prefix, replace(_INVENTING, seed=number), follow_up)
