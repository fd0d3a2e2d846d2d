"""Rounding a distilled model to q4, judged by the packer and the kernels that will run it."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import make_checkpoint, random_tokens
from forerun import _native
from forerun.system.memory import Memory
from forerun.training import rounding
from forerun.training.rounding import rounded


def packed(weights):
    outputs, inputs = weights.shape
    data = Memory(_native.packed_bytes(_native.Format.q4_0, outputs, inputs)).bytes
    values = np.ascontiguousarray(weights.bfloat16().float().numpy())  # as they are stored
    assert _native.pack(_native.Format.q4_0, outputs, 0, values, data, _native.Pool(1))
    rows = _native.Matrix(_native.Format.q4_0, outputs, inputs, data).rows(list(range(outputs)))
    return torch.from_numpy(rows)


@pytest.mark.parametrize("seed", range(3))
def test_packing_keeps_it_and_the_outputs_are_closer(seed):
    torch.manual_seed(seed)
    weights, mixing = (
        torch.randn(48, 128),
        torch.randn(128, 128) * torch.logspace(0, -2, 128)[:, None],
    )
    weights[0, :32] = 0
    seen, unseen = torch.randn(2, 2000, 128) @ mixing
    seen[:, 5] = 0
    unseen[:, 5] = 0
    ours = rounded(weights, seen.T @ seen)
    torch.testing.assert_close(packed(ours), ours, rtol=1e-3, atol=0)
    errors = [(unseen @ (one - weights).T).norm() for one in (ours, packed(weights))]
    assert errors[0] < 0.7 * errors[1]


def test_inputs_that_were_never_seen_leave_plain_rounding():
    weights = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    error = (rounded(weights, torch.zeros(64, 64)) - weights).norm()
    assert 0.98 < error / (packed(weights) - weights).norm() < 1.02


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text"])
def test_rebalancing_changes_no_logit(tmp_path, monkeypatch, family):
    folder = make_checkpoint(tmp_path, family, head_dim=16, mlp_bias=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, down = torch.tensor([random_tokens(50)]), model.model.layers[0].mlp.down_proj
    logits, weights = model(tokens).logits, down.weight.clone()
    monkeypatch.setattr(rounding, "rounded", lambda weights, moment: weights)
    rounding.round_for_q4(model.get_decoder(), lambda: model(tokens))
    torch.testing.assert_close(model(tokens).logits, logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(down.weight, weights) == (family == "gemma3_text")
