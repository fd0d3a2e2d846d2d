"""A draft model's logits come from a rough output matrix, except for the highest."""

import numpy as np

from checkpoints import MEDIUM, SMALL, backend_for, logits_of
from forerun import _native
from forerun.backends.native.shortlist import rough_head_bytes
from forerun.config import parse_config, parse_drafters
from forerun.runtime.loaders.base import MemoryPlan
from forerun.runtime.loaders.native_loaders import NativeDraftModelLoader
from forerun.runtime.model import Model
from forerun.runtime.runtime import load_runtime
from forerun.weights.packed.layout import PRECISIONS, Layout, Precision

TEXT = "The river rises in the northern hills, and runs for 412 kilometres before it meets the sea."


def test_the_highest_logits_are_those_of_the_whole_matrix():
    model = Model.open(SMALL)
    loader, tokens = NativeDraftModelLoader(model, PRECISIONS["q4"]), model.tokenizer.encode(TEXT)
    ours = logits_of(loader.load(MemoryPlan(256, 8), _native.Pool(2)), tokens, chunk=1)
    whole = logits_of(backend_for(SMALL, "q4"), tokens)
    best = np.argsort(whole)[:, -2:]
    assert np.array_equal(np.argsort(ours)[:, -2:], best)
    assert np.array_equal(np.take_along_axis(ours, best, 1), np.take_along_axis(whole, best, 1))
    assert np.median((ours == whole).sum(1)) == 16 * _native.GROUP
    assert np.corrcoef(ours.ravel(), whole.ravel())[0, 1] > 0.98
    assert loader.weight_bytes == loader.layout.size + rough_head_bytes(loader.layout)


def test_no_copy_is_made_where_it_would_save_little():
    spec, q4 = Model.open(SMALL).spec, _native.Format.q4
    assert not rough_head_bytes(Layout(spec, Precision("all q4", q4, q4)))
    assert not rough_head_bytes(
        Layout(spec, Precision("heavy", _native.Format.f32, _native.Format.q8))
    )


def test_a_draft_model_has_finer_keys_and_values_and_a_cache_file_of_its_own():
    [_, drafter] = load_runtime(parse_config(MEDIUM, draft=["lookup", SMALL])).drafters.loaders(
        parse_drafters(["lookup", SMALL])
    )
    layout = drafter.backend.weights.layout
    formats = {role: layout.tensors[f"29.{role}"].format.name for role in ("query", "key", "value")}
    assert formats == {"query": "q4", "key": "q8", "value": "q8"}
    assert layout.precision.name not in PRECISIONS
