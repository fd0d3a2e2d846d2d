"""A fingerprint by which a resumed run tells whether it still has the same model."""

import json

import xxhash

from forerun.runtime.model import Model
from forerun.weights.checkpoint import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
)

# Weights are hashed in evenly spaced samples. These cover all of a file of up to 256 MB, and in a
# file of 5 GB they touch every matrix of 1.4 MB or more.
_SAMPLES = 4096
_SAMPLE_BYTES = 64 << 10
# A file's start is hashed in full. A GGUF header with 262,144 tokens is well within this size.
_HEADER_BYTES = 32 << 20
# Saving a model again changes these keys, but none of its answers.
_IGNORED_KEYS = ("_name_or_path", "name_or_path", "transformers_version")


def model_fingerprint(model: Model) -> str:
    """Hashes the weights, config, tokenizer and template, but not their paths.

    The hash is stored in files, so the way that it is computed must not change.
    """
    digest, checkpoint = xxhash.xxh3_64(), model.checkpoint
    for path in checkpoint.weight_files():
        size = path.stat().st_size
        with path.open("rb") as stream:
            digest.update(stream.read(_HEADER_BYTES))
            for start in range(_HEADER_BYTES, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                stream.seek(start)
                digest.update(stream.read(_SAMPLE_BYTES))
    if model.is_gguf:  # its header has the rest, and our translation of that may change
        return digest.hexdigest()
    for name in (CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS):
        settings = {k: v for k, v in checkpoint.json(name).items() if k not in _IGNORED_KEYS}
        digest.update(json.dumps(settings, sort_keys=True).encode())
    for name in (TOKENIZER, CHAT_TEMPLATE):
        digest.update((checkpoint.text(name) or "").encode())
    return digest.hexdigest()
