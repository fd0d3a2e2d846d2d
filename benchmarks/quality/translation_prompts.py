"""Prompts to translate English into German, from two parts of Spec-Bench that share no text.

`train` takes the sentences of its summarisation articles; `test` the English references of its
translation task.
"""

import json
import re
import sys
from pathlib import Path


def main() -> None:
    path, part = sys.argv[1:]
    questions = [json.loads(line) for line in Path(path).read_text().splitlines()]
    if part == "test":
        sentences = [q["reference"][0] for q in questions if q["category"] == "translation"]
    else:
        articles = [q["turns"][0] for q in questions if q["category"] == "summarization"]
        text = " ".join(article.removeprefix("Summarize: ") for article in articles)
        sentences = [one for one in re.split(r"(?<=[a-z][.?!]) +(?=[A-Z])", text) if len(one) < 300]
    for sentence in sentences:
        print(json.dumps({"prompt": f"Translate English to German: {sentence}", "category": "de"}))
