"""What tells a run that is resumed whether it still has the same model."""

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

# A file of up to 256 MB is read whole. In one of 5 GB, no matrix of 1.4 MB escapes.
_STRETCHES, _STRETCH_BYTES = 4096, 64 << 10
# Read whole: a GGUF header with a vocabulary of 262,144 tokens is well within it.
_HEADER_BYTES = 32 << 20
# Saving a model again changes these, and no answer.
_INCIDENTAL = ("_name_or_path", "name_or_path", "transformers_version")


def model_fingerprint(model: Model) -> str:
    """Of weights, config, tokenizer and template, wherever they lie. It is stored in files."""
    digest, checkpoint = xxhash.xxh3_64(), model.checkpoint
    for path in checkpoint.weight_files():
        size = path.stat().st_size
        with path.open("rb") as stream:
            digest.update(stream.read(_HEADER_BYTES))
            for start in range(_HEADER_BYTES, size, max(size // _STRETCHES, _STRETCH_BYTES)):
                stream.seek(start)
                digest.update(stream.read(_STRETCH_BYTES))
    if model.is_gguf:  # its header has the rest, and our translation of that may change
        return digest.hexdigest()
    for name in (CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS):
        settings = {k: v for k, v in checkpoint.json(name).items() if k not in _INCIDENTAL}
        digest.update(json.dumps(settings, sort_keys=True).encode())
    for name in (TOKENIZER, CHAT_TEMPLATE):
        digest.update((checkpoint.text(name) or "").encode())
    return digest.hexdigest()
