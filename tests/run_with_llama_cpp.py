"""Saves llama.cpp's logits: a GGUF file, in JSON the tokens and metadata, and where to."""

import json
import sys

if __name__ == "__main__":
    import numpy as np

    from llama_cpp import Llama

    path, tokens, metadata, output = sys.argv[1:]
    model = Llama(
        path, n_ctx=256, logits_all=True, verbose=False, kv_overrides=json.loads(metadata)
    )
    model.eval(json.loads(tokens))
    np.save(output, model.scores[: model.n_tokens])
