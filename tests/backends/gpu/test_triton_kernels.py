"""Each Triton kernel against PyTorch, and a row alone against that row in a batch."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.backends.pytorch.device_hidden_states import copy_in_order
from forerun.backends.segments import PagedSegment, TokenTree
from forerun.backends.triton import matmul
from forerun.backends.triton.norms import add_and_normalise
from forerun.backends.triton.paged_attention import AttentionWeights, attend, tile_rows
from forerun.backends.triton.pass_layout import lay_out
from forerun.backends.triton.slot_copies import copy_slots
from forerun.kv.pages import PagePool
from forerun.models.layers import Attention
from forerun.models.rope import Rope
from gpus import DEVICE, DTYPES

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def normal(dtype, *shape):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(found, expected, dtype):
    """Results, or attention's inner values, are rounded to `dtype` up to three times."""
    error = (found.double() - expected).norm() / expected.norm()
    assert error < max(3 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(70, 33, True), (130, 600, False)])
def test_products(dtype, outputs, inputs, biased):
    torch.manual_seed(0)
    values, weights = normal(dtype, 131, inputs), normal(dtype, outputs, inputs) * inputs**-0.5
    matrix = matmul.Matrix(weights, normal(dtype, outputs) if biased else None)
    expected = values.double() @ weights.double().T + (matrix.bias.double() if biased else 0)
    parts, gated = matmul.partial_products(values, matrix), matmul.gated_product(values, matrix)
    assert len(parts) == -(-inputs // 256)
    assert_close(parts.sum(0), expected, torch.float32)
    gate, up = expected.chunk(2, 1)
    assert_close(gated, torch.nn.functional.silu(gate) * up, dtype)
    for rows in (1, 17, 33):  # one for each smaller tile
        assert matmul.partial_products(values[-rows:].clone(), matrix).equal(parts[:, -rows:])
        assert matmul.gated_product(values[-rows:].clone(), matrix).equal(gated[-rows:])

    picked, columns = (
        torch.tensor([130, 4], device=DEVICE),
        2 * torch.arange(outputs, device=DEVICE),
    )
    logits = matmul.logits(values, picked, matrix, 2 * outputs, columns)
    assert_close(logits[:, ::2], expected[picked], torch.float32)
    assert (logits[:, 1::2] == -torch.inf).all()


@pytest.mark.parametrize("width", [6, 100])
def test_norms(dtype, width):
    torch.manual_seed(0)
    residual, parts = normal(torch.float32, 5, width), normal(torch.float32, 3, 5, width)
    weights, total = normal(dtype, width), residual.double() + parts.sum(0)
    alone = add_and_normalise(residual[3:4].clone(), parts[:, 3:4].contiguous(), weights, 0.01)
    found = add_and_normalise(residual, parts, weights, 0.01)
    assert_close(residual, total, torch.float32)
    assert_close(found, torch.nn.functional.rms_norm(total, [width], weights.double(), 0.01), dtype)
    assert found[3].equal(alone[0])


def finished(heads, norm, rotation):
    """[rows, heads, size] in float64, normalised and turned."""
    if norm is not None:
        heads = torch.nn.functional.rms_norm(heads, norm.shape, norm.double(), 1e-6)
    cos, sin = rotation[:, None].unbind(2)
    pairs = cos.shape[2]
    first, second, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], 2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "window", "normed", "start"),
    [(4, 2, 16, 8, 0, False, 61), (3, 1, 10, 3, 7, True, 30), (1, 1, 40, 0, 530, False, 600)],
)
@settings(max_examples=1 if DEVICE == "cpu" else 20)
@given(st.integers(0, 999))
def test_attention(dtype, heads, kv_heads, size, pairs, window, normed, start, seed):
    luck = random.Random(seed)
    parents = [luck.randint(max(node - 3, -1), node - 1) for node in range(7)]
    torch.manual_seed(0)
    spec = Attention(
        hidden=1,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size,
        score_scale=0.3,
        rope=Rope(),
        window=window,
        head_norms=normed,
        output_norm=False,
    )
    norms = [normal(dtype, size) if normed else None for _ in range(2)]
    layer = AttentionWeights(spec, normal(torch.float32, 640, 2, pairs).tanh(), *norms, 1e-6)
    parts, pages = (
        normal(torch.float32, 2, 7, (heads + 2 * kv_heads) * size) / 2,
        torch.randperm(20).tolist(),
    )
    past, slots = (
        normal(dtype, 2, start, kv_heads * size),
        PagePool(20, 32).slots(pages, range(start)),
    )

    def run(nodes, parents, rows):
        cache = torch.full((2, 640, kv_heads * size), torch.nan, dtype=dtype, device=DEVICE)
        cache[:, slots] = past
        segment = PagedSegment(TokenTree(nodes, parents), pages, start, 0)
        layout = torch.from_numpy(lay_out([segment], rows, tile_rows(spec))).to(DEVICE)
        padded = torch.nn.functional.pad(parts[:, nodes], (0, 0, 0, rows - len(nodes)))
        return attend(padded, layout, cache, layer)

    found = run(list(range(7)), parents, 9)
    for node in (2, 6):
        path = [node]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        assert run(path, range(-1, len(path) - 1), len(path))[-1].equal(found[node])

        rotation = layer.rotation[start : start + len(path)]
        query, keys, values = (
            parts.double()
            .sum(0)[path]
            .unflatten(1, (-1, size))
            .split([heads, kv_heads, kv_heads], 1)
        )
        query, keys = finished(query, norms[0], rotation)[-1], finished(keys, norms[1], rotation)
        keys, values = (
            torch.cat([old.unflatten(1, (-1, size)), new])[-window:].repeat_interleave(
                heads // kv_heads, 1
            )
            for old, new in zip(past.double(), (keys, values), strict=True)
        )
        shares = (0.3 * (query * keys).sum(2, True)).softmax(0)
        assert_close(found[node], (shares * values).sum(0).flatten(), dtype)


def test_copies_follow_each_other(dtype):
    planes, pairs = normal(dtype, 3, 9, 300), [(4, 1), (1, 7), (8, 4)]
    expected, together = planes.clone(), planes.clone()
    for source, target in pairs:
        expected[:, target] = expected[:, source]
    copy_slots(planes, pairs)
    copy_in_order(together, pairs)
    assert planes.equal(expected)
    assert together.equal(expected)
