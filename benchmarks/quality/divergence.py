"""How far each precision's predictions are from bf16's: the mean KL divergence, in nats.

The text is Spec-Bench's news articles. Other installs of Forerun can be named by their Pythons.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.harness import Rig
from common.prompts import articles
from forerun.backends.base import Backend
from forerun.backends.host_result import HostResult
from forerun.backends.segments import Segment, TokenTree
from forerun.config import DEFAULT_MODEL

# Short texts are scored whole. Of the long one, only so many tokens at the end are scored.
_WINDOW, _CHUNK = 1024, 64


def write_logits(backend: Backend, tokens: list[int], out: NDArray[np.float32]) -> None:
    """Fills `out` with the logits of the last tokens."""
    unscored = len(tokens) - len(out)
    with backend.kv.scratch(len(tokens)) as sequence:
        for start in range(0, len(tokens), _CHUNK):
            chunk = TokenTree.chain(tokens[start : start + _CHUNK])
            scored = _CHUNK * (start >= unscored)
            result = backend.forward([Segment(sequence, chunk, scored)])
            backend.kv.commit(sequence, range(_CHUNK))
            assert isinstance(result, HostResult)
            if scored:
                out[start - unscored :][:scored] = result.logits


def record(options: argparse.Namespace, setting: str, path: Path) -> None:
    """A setting is a precision, perhaps with `+kv` for --kv-precision q8, or else a GGUF file."""
    precision, _, kv = setting.partition("+")
    model, precision = (setting, "auto") if Path(setting).is_file() else (options.model, precision)
    context = max(options.context, _WINDOW)
    kv_precision = "q8" if kv == "kv" else "auto"
    rig = Rig(model, precision=precision, kv_precision=kv_precision, draft="none", context=context)
    tokens = rig.runtime.model.tokenizer.encode(articles(options.questions))
    texts = [tokens[at : at + _WINDOW] for at in range(0, options.tokens, _WINDOW)]
    texts += [tokens[-options.context :]] * bool(options.context)
    shape = (len(texts), _WINDOW, rig.target.vocabulary)
    logits = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    for text, out in zip(texts, logits, strict=True):
        write_logits(rig.target, text, out)


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted: NDArray[np.float32] = logits - logits.max(1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True, dtype=np.float64))
    return shifted


def divergences(reference: Path, other: Path) -> list[float]:
    """One mean for each text."""
    means = []
    for ours, theirs in zip(np.load(reference, "r"), np.load(other, "r"), strict=True):
        exact, rounded = log_softmax(ours), log_softmax(theirs)
        means.append(float((np.exp(exact) * (exact - rounded)).sum(dtype=np.float64)) / _WINDOW)
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("settings", nargs="+", help="such as q8, q4, q8+kv, or a GGUF file")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pythons", nargs="+", default=[sys.executable])
    parser.add_argument("--tokens", type=int, default=8192, help="in short texts")
    parser.add_argument("--context", type=int, default=8000, help="the long text, if any")
    parser.add_argument("--reference", type=Path, help="keeps bf16's logits for the next run")
    parser.add_argument("--record", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        return record(options, options.record[0], Path(options.record[1]))
    if options.context % _CHUNK or 0 < options.context < _WINDOW:
        parser.error(f"--context must be 0, or a multiple of {_CHUNK} from {_WINDOW} up")

    with tempfile.TemporaryDirectory() as folder:
        other = Path(folder, "other.npy")
        reference = options.reference or Path(folder, "bf16.npy")

        def run(python: str, setting: str) -> Path:
            command = [python, str(Path(__file__).parents[1]), "divergence", *sys.argv[1:]]
            subprocess.run([*command, "--record", setting, other], check=True)
            return other

        if not reference.exists():
            shutil.move(run(sys.executable, "bf16"), reference)
        for setting in options.settings:
            for python in options.pythons:
                means = divergences(reference, run(python, setting))
                long = f", after a long text {means.pop():.5f}" if options.context else ""
                print(f"{setting}: {np.mean(means):.5f}{long}  ({python})", flush=True)
    return None
