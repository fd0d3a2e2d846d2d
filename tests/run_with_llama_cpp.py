"""Saves llama.cpp's logits: a GGUF file, a list of tokens in JSON, and where to."""

import json
import sys

if __name__ == "__main__":
    import numpy as np

    from llama_cpp import Llama

    path, tokens, output = sys.argv[1:]
    model = Llama(path, n_ctx=256, logits_all=True, verbose=False)
    model.eval(json.loads(tokens))
    np.save(output, model.scores[: model.n_tokens])
