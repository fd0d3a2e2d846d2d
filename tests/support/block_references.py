"""The makers' own modules of block drafters, fed with transformers' hidden states.

`expected` gives the logits of the token after a path of guesses, and the confidence's log-odds.
"""

import importlib
import importlib.util
import json
import sys
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import Gemma4ForCausalLM, Gemma4TextConfig, Qwen3Config

from block_drafters import BLOCK, DSPARK, MASK, RANK
from heads import write_drafter
from references import reference


def _selected(logits, candidates, scores):
    return torch.full_like(logits, -torch.inf).scatter(-1, candidates, scores)


class BlockReference:
    """speculators' modules."""

    def __init__(self, target, drafter):
        from speculators.models import dflash2, dspark

        if drafter.format == "dflash2":
            config = dflash2.DFlash2SpeculatorConfig(**drafter.speculators_settings())
            kind = dflash2.DFlash2DraftModel
        else:
            settings = {"markov_rank": 0, "enable_confidence_head": False}
            settings["sample_from_anchor"] = drafter.format in ("deepspec", "dspark")
            config = dspark.DSparkSpeculatorConfig(**settings | drafter.speculators_settings())
            kind = dspark.DSparkDraftModel
        config.transformer_layer_config._attn_implementation = "eager"
        self.module, self.target = kind(config).eval(), reference(target)
        tables = load_file(target / "model.safetensors")
        lent = {"embed_tokens.weight": tables["model.embed_tokens.weight"]}
        lent["lm_head.weight"] = tables["lm_head.weight"]
        missing, unknown = self.module.load_state_dict(lent | drafter.tensors, strict=False)
        assert not unknown
        assert all(name.startswith("verifier") for name in missing)

    @torch.no_grad()
    def expected(self, text, path):
        from speculators.models.dspark import core

        module, found = self.module, []
        ids = torch.tensor([[*text, *path, *[0] * (module.block_size - len(path))]])
        states = self.target(ids, output_hidden_states=True).hidden_states
        taps = torch.cat([states[tap] for tap in module.target_layer_ids], -1)
        anchors = (torch.arange(ids.shape[1]) == len(text) - 1)[None]
        inputs = taps, ids, anchors, states[-1], torch.zeros_like(ids)
        row = len(path) + (not module.config.sample_from_anchor)
        if selector := getattr(module, "candidate_selector", None):
            hidden, logits, *_ = module._backbone_forward(*inputs, None, max_anchors=1)
            previous = torch.tensor([*text, *path][-1])
            return _selected(
                logits[0, row], *selector.select(logits[0, row], hidden[0, row], previous)
            ), 0
        # Its forward pass returns only a loss, so the loss's arguments are taken.
        with (
            mock.patch.object(core, "compute_metrics", lambda *a, **_: (found.extend(a), None)),
            torch.compiler.set_stance("force_eager"),
        ):
            module(*inputs, max_anchors=1)
        logits, _, confidences, *_ = found
        logits = logits[0, row]
        if module.t2d is not None:
            logits = _selected(module.t2d.float(), module.t2d.nonzero().flatten(), logits)
        return logits, 0 if confidences is None else float(confidences[0, row])


class _BorrowingReference:
    """A module that takes its embedding and LM head from the target."""

    def __init__(self, target, folder, kind, rename=lambda name: name):
        settings = json.loads((folder / "config.json").read_text())
        settings |= settings["dflash_config"] | {"num_target_layers": 4}
        settings["dflash_config"] = {"confidence_head_with_markov": True} | settings
        config = Qwen3Config(**{k: v for k, v in settings.items() if k != "model_type"})
        config._attn_implementation = "sdpa"
        self.module, self.target = kind(config).eval(), reference(target)
        tensors = load_file(folder / "model.safetensors")
        self.module.load_state_dict({rename(name): one for name, one in tensors.items()})

    def _hidden(self, text, scale=1):
        """The target's own embedding module applies any scale that its family has."""
        from dflash.model import extract_context_feature

        states = self.target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[text[-1], *[MASK] * (BLOCK - 1)]])
        return self.module(
            position_ids=torch.arange(len(text) - 1 + BLOCK)[None],
            noise_embedding=scale * self.target.get_input_embeddings()(block),
            target_hidden=extract_context_feature(states, self.module.target_layer_ids),
        )


class ZLabReference(_BorrowingReference):
    """The dflash package."""

    def __init__(self, target, folder):
        from dflash import model

        is_second = "DFlash2" in (folder / "config.json").read_text()
        kind = model.DFlash2DraftModel if is_second else model.DFlashDraftModel
        super().__init__(target, folder, kind, lambda name: name.replace("book", "book.weight"))

    @torch.no_grad()
    def expected(self, text, path):
        from dflash import model

        module, found = self.module, []
        hidden = self._hidden(text, getattr(module.config, "input_embedding_scale", 1))
        hidden = hidden[:, 1 + len(path), None]
        logits = module.compute_logits(hidden, self.target.lm_head)
        if not hasattr(module, "candidate_selector"):
            return logits[0, 0], 0
        # It returns only probabilities, so the scores are taken on their way.
        with mock.patch.object(model, "_sampling_probs", lambda s, _: found.append(s) or s.exp()):
            previous = torch.tensor([*text, *path][-1:])
            _, candidates, _ = module.propose(hidden, previous, self.target.lm_head, 1)
        return _selected(logits, candidates, found[0])[0, 0], 0


def _specforge(name):
    """Imports one of SpecForge's drafters, without the package's list, which needs CUDA."""
    package = "specforge.modeling.draft"
    sys.modules.setdefault(
        package, importlib.util.module_from_spec(importlib.util.find_spec(package))
    )
    return importlib.import_module(f"{package}.{name}")


def _dspark_heads(module, logits, hidden, previous):
    inputs = {"prev_token_ids": torch.tensor([[previous]]), "hidden_states": hidden}
    logits = module.apply_logits_head(logits, **inputs)
    return logits[0, 0], float(module.predict_confidence(**inputs))


class SpecForgeReference(_BorrowingReference):
    """The specforge package. As in its training loop, each row predicts the next token."""

    def __init__(self, target, folder):
        super().__init__(target, folder, _specforge("dspark").DSparkDraftModel)

    @torch.no_grad()
    def expected(self, text, path):
        from transformers.models.gptj.modeling_gptj import rotate_every_two

        def interleaved(queries, keys, cos, sin):
            cos, sin = (one[:, None].chunk(2, -1)[0].repeat_interleave(2, -1) for one in (cos, sin))
            return (
                one * cos[..., -one.shape[2] :, :]
                + rotate_every_two(one) * sin[..., -one.shape[2] :, :]
                for one in (queries, keys)
            )

        layers = _specforge("dflash")
        is_usual = getattr(self.module.config, "rope_is_neox_style", True)
        rope = layers.apply_rotary_pos_emb if is_usual else interleaved
        with mock.patch.object(layers, "apply_rotary_pos_emb", rope):
            hidden = self._hidden(text)[:, len(path), None]
        return _dspark_heads(self.module, self.target.lm_head(hidden), hidden, [*text, *path][-1])


class GemmaDSpark:
    """DeepSpec's drafter for Gemma 4, from transformers' model and SpecForge's heads.

    DeepSpec has no package. In its code, every layer projects the fused states to keys and values
    with no input norm, so here they take the place of that norm's output in the context's rows.
    """

    def __init__(self, target, folder):
        self.settings = {
            "vocab_size": 258,
            "hidden_size": 64,
            "intermediate_size": 80,
            "head_dim": 16,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "global_head_dim": 32,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "final_logit_softcapping": 2.0,
            "hidden_size_per_layer_input": 0,
            "layer_types": ["full_attention"] * 2,
            "tie_word_embeddings": False,
        }
        self.target, dspark = reference(target), _specforge("dspark")
        self.network = Gemma4ForCausalLM(Gemma4TextConfig(**self.settings)).eval()
        decoder = self.network.model
        decoder.lm_head, decoder.fc = self.network.lm_head, torch.nn.Linear(128, 64, bias=False)
        decoder.hidden_norm = type(decoder.norm)(64)
        decoder.markov_head = dspark.VanillaMarkovHead(vocab_size=258, markov_rank=RANK)
        decoder.confidence_head = dspark.AcceptRatePredictor(64 + RANK)
        torch.manual_seed(0)
        for name, tensor in decoder.state_dict().items():
            is_scale = "norm" in name or "scalar" in name
            tensor.copy_((0.6 * is_scale + 0.12 * torch.randn(tensor.shape)).bfloat16())
        own = {"architectures": ["Gemma4DSparkModel"], "model_type": "gemma4_text"}
        own |= {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": [0, 2]}
        write_drafter(folder, self.settings | own | DSPARK, decoder.state_dict())

    @torch.no_grad()
    def expected(self, text, path):
        decoder, known = self.network.model, len(text) - 1
        states = self.target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        fused = decoder.hidden_norm(decoder.fc(torch.cat([states[1], states[3]], -1)))
        hooks = [
            layer.input_layernorm.register_forward_hook(
                lambda _module, _inputs, rows: torch.cat([fused, rows[:, known:]], 1)
            )
            for layer in decoder.layers
        ]
        ids = torch.tensor([[*text, *[MASK] * (BLOCK - 1)]])
        everything = {"full_attention": torch.zeros(1, 1, ids.shape[1], ids.shape[1])}
        found = self.network(
            ids, attention_mask=everything, output_hidden_states=True, use_cache=False
        )
        for hook in hooks:
            hook.remove()
        row, previous = known + len(path), torch.tensor([*text, *path][-1])
        features = torch.cat(
            [found.hidden_states[-1][0, row], decoder.markov_head.markov_w1(previous)]
        )
        bias = decoder.markov_head.compute_step_bias(previous, None)
        return found.logits[0, row] + bias, float(decoder.confidence_head(features))
