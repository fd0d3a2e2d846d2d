"""Each large step of a pass has work for many threads."""

import numpy as np
import pytest

from checkpoints import random_tokens
from forerun import _native
from forerun.backends.native.native_backend import KvMemory, NativeBackend
from forerun.backends.native.packed_model import PackedWeights
from forerun.backends.segments import Segment, TokenTree
from forerun.models.spec import read_spec
from forerun.weights.packed.layout import PRECISIONS, Layout

ONE_LAYER_OF_SMOLLM3 = {
    "model_type": "smollm3",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
THREADS = 32


@pytest.mark.parametrize(("context", "rows"), [(2000, 1), (2000, 8), (16000, 1), (0, 64)])
def test_smollm3_keeps_32_threads_busy(context, rows):
    layout, pool = Layout(read_spec(ONE_LAYER_OF_SMOLLM3), PRECISIONS["q4"]), _native.Pool(THREADS)
    weights = PackedWeights(layout, np.zeros(layout.size, np.uint8))
    backend = NativeBackend(weights, pool, 16384, KvMemory(layout.spec, 512))
    with backend.kv.scratch(context + rows) as sequence:
        backend.kv.commit(sequence, range(context))
        segment = Segment(sequence, TokenTree.chain(random_tokens(rows)), rows)
        counts = pool.count_tasks(lambda: backend.forward([segment]))
    # The steps that are left out do a few operations for each value of a row.
    _, _, qkv, _, attention, _, output, _, gate_and_up, _, down, _, head = counts
    assert min(qkv, attention, output, gate_and_up, down, head) >= THREADS
