"""Prints the Spec-Bench first turns that come nearest to a length, chat template included."""

import argparse
import json
from pathlib import Path

from forerun.config import DEFAULT_MODEL
from forerun.prompt_files.prompt_entries import PromptEntry, read_prompts
from forerun.runtime.model import Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("tokens", type=int)
    parser.add_argument("count", type=int)
    options = parser.parse_args()
    encoder = Model.open(DEFAULT_MODEL).encoder

    def distance(entry: PromptEntry) -> int:
        return abs(len(encoder.encode(entry.messages)) - int(options.tokens))

    for entry in sorted(read_prompts(options.questions), key=distance)[: options.count]:
        print(json.dumps({"prompt": entry.prompt, "category": entry.category}))
