"""Independent references: transformers, and the speculators package for heads."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from heads import TAPS


def reference(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def relative_error(ours, theirs):
    return np.sqrt(np.mean((ours - theirs) ** 2)) / theirs.std()


class Reference:
    """speculators' head, fed with transformers' hidden states."""

    def __init__(self, target, head):
        from speculators import SpeculatorModel, SpeculatorModelConfig

        config = SpeculatorModelConfig.from_pretrained(head)
        config.speculators_config.verifier.name_or_path = str(target)
        config.transformer_layer_config._attn_implementation = "eager"
        self.head = SpeculatorModel.from_pretrained(head, config=config).float()
        self.target = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        self.logits = []
        self.head.lm_head.register_forward_hook(lambda *call: self.logits.append(call[2]))

    @torch.no_grad()
    def error(self, text, path, found):
        ids = torch.tensor([text + path])
        last = []  # a head reads the last layer's output before the final norm
        with self.target.model.norm.register_forward_pre_hook(lambda _, given: last.extend(given)):
            states = [*self.target(ids, output_hidden_states=True).hidden_states[:-1], *last]
        taps = torch.cat([states[tap] for tap in getattr(self.head.config, TAPS)], -1)
        self.head(taps[:, :-1], ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=len(path) + 1)
        expected = self.logits[-1][0, len(text) - 2].numpy()
        guessable = np.ones(len(found), bool) if self.head.t2d is None else self.head.t2d.numpy()
        assert (np.isfinite(found) == guessable).all()
        return (found[guessable] - expected).std() / expected.std()
