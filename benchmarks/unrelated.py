"""What lookup across requests costs a request when its index is full of text about other things.

Before each request, its own scope is filled with code, and with news that it is not asked about.
"""

import argparse
import itertools
import statistics
from collections.abc import Hashable
from pathlib import Path

import forerun
from forerun import SamplingParams
from forerun.bench.race import race
from forerun.config import DEFAULT_MODEL
from forerun.speculation.answer_index import CAPACITY, AnswerIndex
from forerun.speculation.proposers.shared_lookup import SharedLookupProposer
from harness import Rig, spec_bench


def other_texts(questions: Path, asked: list[str]) -> list[str]:
    news = [text for task, text in spec_bench(questions, 80) if task == "summarization"]
    files = sorted(Path(forerun.__file__).parent.rglob("*.py"))
    code = (path.read_text(encoding="utf-8") for path in files)
    pairs = zip((text for text in news if text not in asked), code, strict=False)
    return [text for pair in pairs for text in pair]


def fill(index: AnswerIndex, scope: Hashable, texts: list[list[int]]) -> None:
    supply, added = itertools.cycle(texts), 0
    while added < CAPACITY:
        index.add(scope, tokens := next(supply), 0)
        added += len(tokens)
    index.read(CAPACITY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--per-task", type=int, default=4)
    options = parser.parse_args()

    rig = Rig(options.model)
    chat = rig.runtime.chat
    asked = [text for _, text in spec_bench(options.questions, options.per_task)]
    texts = [chat.tokenizer.encode(text) for text in other_texts(options.questions, asked)]
    speculators = [rig.speculator("auto", shared_lookup=False), rig.speculator("auto")]
    [shared] = [one for one in speculators[1].proposers if isinstance(one, SharedLookupProposer)]
    engines = [rig.engine(one, rig.shared) for one in speculators]
    params = SamplingParams(max_tokens=options.tokens, temperature=0)
    seconds, identical = [], True
    for text in asked:
        prompt = rig.encode(text)
        rig.prefill(prompt)
        off, on = requests = [rig.request(prompt, params) for _ in engines]
        on.sequence.isolate()
        fill(shared.index, on.sequence.scope, texts)
        race(list(zip(engines, requests, strict=True)))
        seconds.append((off.stats.decode_seconds, on.stats.decode_seconds))
        identical &= off.sequence.tokens == on.sequence.tokens

    without, spent = map(sum, zip(*seconds, strict=True))
    ratio, counts = without / spent, engines[1].counts
    error = statistics.stdev(a - ratio * b for a, b in seconds) * len(seconds) ** 0.5 / spent
    print(f"{rig.target.description}, {len(asked)} prompts, identical: {identical}")
    print(f"with a full index: {ratio:.3f} ± {error:.3f} (standard error) of the speed without")
    print(
        f"it made {counts.drafted_by[shared.name]} of the {counts.drafted_by.total()} guesses that "
        f"were checked, and {counts.accepted_by[shared.name]} of them were right"
    )


if __name__ == "__main__":
    main()
