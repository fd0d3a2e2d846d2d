"""Two kinds of traffic about the sentences of Spec-Bench's articles and passages."""

import random
import re
from pathlib import Path

from common.prompts import spec_bench

KINDS = {
    "translation": "Translate English to German: {}",
    "quiz": (
        "Write a multiple-choice question about the sentence below. Reply in JSON, with the keys "
        "question, options, answer and explanation.\n\n{}"
    ),
}
_TEXTS_PER_TASK = 40
_UNSEEN_EVERY = 8  # texts


def traffic(questions: Path, kind: str, left_out: set[str]) -> tuple[list[str], list[str]]:
    """Prompts to serve, and unseen ones from other texts. No text in `left_out` is used."""
    texts = [
        text
        for task, text in spec_bench(questions, _TEXTS_PER_TASK)
        if task in ("summarization", "rag") and text not in left_out
    ]
    served: list[str] = []
    unseen: list[str] = []
    for number, text in enumerate(texts):
        pieces = re.split(r"(?<=[a-z][.?!]) +(?=[A-Z])|\n", text.removeprefix("Summarize: "))
        prompts = (KINDS[kind].format(one) for one in pieces if 40 < len(one) < 300)
        (served if number % _UNSEEN_EVERY else unseen).extend(prompts)
    unseen = [prompt for prompt in unseen if prompt not in served]
    for part in (served, unseen):
        random.Random(0).shuffle(part)
    return served, unseen
