"""Translates an example into the tokens of a student whose tokenizer is not the target's."""

import itertools
from collections import defaultdict

import torch

from forerun.text.transcoder import Transcoder
from forerun.training.dataset import Example


def translated(example: Example, transcoder: Transcoder) -> Example:
    """The example in the student's tokens, with a label for every token of the answer.

    Where both tokenizers begin a token, each of the target's choices counts for the first student
    token of its text. Elsewhere the only choice is the token that the text has.
    """
    target, student = transcoder.target, transcoder.drafter
    tokens, prompt_length = example.tokens.tolist(), int(example.prompt_length)
    prompt, rest = transcoder.convert_prompt(tokens[:prompt_length])
    prompt += student.codec.encode(rest)
    text = target.codec.decode(tokens[prompt_length:])
    answer = student.codec.encode(text)
    if student.end_token is not None and (tokens[-1] in target.end_tokens or not answer):
        answer.append(student.end_token)

    def first_student_token(token: int) -> int | None:
        if token in target.end_tokens:
            return student.end_token
        return next(iter(student.codec.encode(target.codec.spelling(token))), None)

    # Offsets in bytes mean the same to both, unless the student's tokenizer has changed the text.
    label_at = {}
    if student.codec.decode(answer) == text:
        labels = {position + 1: row for row, position in enumerate(example.positions.tolist())}
        sizes = (len(target.codec.spelling(token)) for token in tokens[prompt_length:-1])
        starts = enumerate(itertools.accumulate(sizes, initial=0), prompt_length)
        label_at = {start: (labels[at], tokens[at]) for at, start in starts if at in labels}

    width = example.choices.shape[1]
    choices, chances = torch.zeros(len(answer), width).int(), torch.zeros(len(answer), width)
    offset = 0
    for row, token in enumerate(answer):
        shares: dict[int | None, float] = defaultdict(float)
        if offset in label_at:
            label, taken = label_at[offset]
            pairs = zip(
                example.choices[label].tolist(), example.chances[label].tolist(), strict=True
            )
            for choice, chance in pairs:
                shares[token if choice == taken else first_student_token(choice)] += chance
        known = {first: share for first, share in shares.items() if first is not None and share > 0}
        ranked = sorted(known.items(), key=lambda entry: -entry[1]) or [(token, 1.0)]
        choices[row, : len(ranked)] = torch.tensor([first for first, _ in ranked])
        chances[row, : len(ranked)] = torch.tensor([share for _, share in ranked])
        offset += len(student.codec.spelling(token))
    return example._replace(
        tokens=torch.tensor(prompt + answer),
        prompt_length=torch.tensor(len(prompt)),
        positions=torch.arange(len(answer)) + len(prompt) - 1,
        choices=choices,
        chances=chances,
    )
