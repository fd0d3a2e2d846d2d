"""Subscriptions to a model's hidden states."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from forerun.backends.pytorch.device_hidden_states import DeviceHiddenStates
from forerun.backends.segments import Segment, TokenTree, store_hidden_states
from forerun.kv.hidden_states import Span
from forerun.kv.manager import KvManager
from forerun.kv.pages import PagePool

both_stores = pytest.mark.parametrize("in_torch", [False, True])


def manager(in_torch):
    store = DeviceHiddenStates(2, 128, 2, torch.device("cpu")) if in_torch else None
    return KvManager(PagePool(32, 4), lambda pairs: None, store)


def run(kv, count, kept=None):
    """A pass of `count` nodes. The state at a tap is that tap, and the slot that it was made in."""
    start = kv.length("s")
    kv.reserve("s", start + count)
    if taps := kv.hidden.taps:
        states = np.float32([[(tap, start + node) for tap in taps] for node in range(count)])
        states = torch.tensor(states) if isinstance(kv.hidden.store, DeviceHiddenStates) else states
        store_hidden_states(kv, [Segment("s", TokenTree.chain([0] * count), 0)], states)
    kv.commit("s", range(count) if kept is None else kept)


@both_stores
@given(st.integers(0, 20), st.integers(1, 20), st.integers(1, 20))
def test_readers_come_and_go_without_disturbing_each_other(in_torch, unread, alone, together):
    kv, end = manager(in_torch), unread + alone + together
    run(kv, unread)
    first = kv.hidden.subscribe([2, 0, 2])
    run(kv, alone)
    second = kv.hidden.subscribe([1, 2])
    run(kv, together)
    assert (first.known_from("s", end), second.known_from("s", end)) == (unread, unread + alone)
    assert second.read([Span("s", range(end - 1, end))]).tolist() == [[1, end - 1, 2, end - 1]]
    second.cancel()
    assert kv.hidden.taps == (0, 2)
    assert first.read([Span("s", range(unread, end))]).tolist() == [
        [2, s, 0, s, 2, s] for s in range(unread, end)
    ]
    first.cancel()
    assert kv.hidden.taps == ()


@both_stores
def test_states_follow_the_kept_path_and_go_with_their_pages(in_torch):
    kv = manager(in_torch)
    reader = kv.hidden.subscribe([0])
    run(kv, 9, kept=[0, 1, 5, 8])
    assert reader.read([Span("s", range(4))])[:, 1].tolist() == [0, 1, 5, 8]
    kv.release("s")
    kv.reserve("s", 4)
    assert reader.known_from("s", 4) == 4
