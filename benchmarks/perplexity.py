"""Perplexity beside llama.cpp's, on Spec-Bench's news articles, by llama-perplexity's method."""

import argparse
import math
import tempfile
from pathlib import Path

import llama_cpp
from forerun.backends.base import CHUNK_TOKENS, Backend
from forerun.backends.segments import Segment, TokenTree
from forerun.config import DEFAULT_MODEL
from harness import Rig, articles

WINDOW = 512


def losses(backend: Backend, window: list[int]) -> list[float]:
    """Only the second half is scored, so that every token has some context."""
    found = []
    with backend.kv.scratch(WINDOW) as sequence:
        for start in range(0, WINDOW, CHUNK_TOKENS):
            chunk = TokenTree.chain(window[start : start + CHUNK_TOKENS])
            scored = CHUNK_TOKENS if start >= WINDOW // 2 else 0
            result = backend.forward([Segment(sequence, chunk, scored)])
            backend.kv.commit(sequence, range(CHUNK_TOKENS))
            following = dict(enumerate(window[start + 1 : start + 1 + scored]))
            logprobs = result.logprobs(following, 0)
            found += [-logprobs(row).chosen for row in following]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--llama", required=True, help="what comes before `llama-perplexity`")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="may be that same file")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--windows", type=int, default=6)
    options = parser.parse_args()

    text = articles(options.questions)
    rig = Rig(options.model, precision=options.precision, draft="none")
    tokens = rig.runtime.model.tokenizer.encode(text)
    found = [
        loss
        for start in range(0, options.windows * WINDOW, WINDOW)
        for loss in losses(rig.target, tokens[start : start + WINDOW])
    ]
    ours = math.exp(sum(found) / len(found))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.txt")
        path.write_text(text, encoding="utf-8")
        theirs = llama_cpp.perplexity(options.llama, options.gguf, path, WINDOW, options.windows)
    print(f"{rig.target.description}: {ours:.4f}, llama.cpp {theirs:.4f}, {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
