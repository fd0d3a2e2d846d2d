"""A model's own drafters in PyTorch, from transformers' modules, and taught one answer by heart."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma4AssistantConfig, Gemma4AssistantForCausalLM


def _randomise(module):
    torch.manual_seed(1)
    with torch.no_grad():
        for name, weights in module.named_parameters():
            weights.normal_(*((0.5, 0.3) if "norm" in name else (0, 0.1)))


class Mtp(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.target = [target.requires_grad_(False)]  # not among its parameters
        decoder, width = target.model, target.config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(decoder.norm) for _ in range(3)
        )
        full = target.config.layer_types.index("full_attention")
        self.layers = torch.nn.ModuleList([copy.deepcopy(decoder.layers[full])])
        _randomise(self.requires_grad_(True))

    def _run(self, tokens, states):
        decoder, count = self.target[0].model, len(tokens)
        # As in vLLM's qwen3_5_mtp.py and llama.cpp's qwen35.cpp: the embedding comes first, and
        # `states` have been through the final norm, the target's or this layer's own.
        halves = (
            self.pre_fc_norm_embedding(decoder.embed_tokens(tokens)),
            self.pre_fc_norm_hidden(states),
        )
        rows, positions = self.fc(torch.cat(halves, -1))[None], torch.arange(count)
        angles = decoder.rotary_emb(
            rows,
            positions.expand(3, 1, -1)
            if hasattr(decoder.rotary_emb, "mrope_section")
            else positions[None],
        )
        mask = torch.full((1, 1, count, count), -1e30).triu(1)
        return self.norm(self.layers[0](rows, position_embeddings=angles, attention_mask=mask))[0]

    def first_guesses(self, text, start):
        """The logits after each token from `start` on."""
        ids = torch.tensor(text)
        states = self.target[0].model(ids[None, :-1]).last_hidden_state[0]
        return self.target[0].lm_head(self._run(ids[1:], states))[start - 1 :]

    def logits(self, text, path):
        ids = torch.tensor(text + path)
        states = self.target[0].model(ids[None, : len(text) - 1]).last_hidden_state[0]
        for end in range(len(text), len(ids) + 1):
            last = self._run(ids[1:end], states)[-1:]
            states = torch.cat([states, last])
        return self.target[0].lm_head(last)[0]

    def save(self, folder):
        own = {f"mtp.{name}": weights.detach() for name, weights in self.named_parameters()}
        save_file(load_file(folder / "model.safetensors") | own, folder / "new")
        (folder / "new").replace(folder / "model.safetensors")


class Assistant(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.target = [target.requires_grad_(False)]
        text = json.loads((folder / "config.json").read_text())
        del text["architectures"]
        wide = text.pop("per_layer_config").popitem()[1]
        text |= {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "per_layer_config": {"1": wide},
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "use_double_wide_mlp": False,
            "enable_moe_block": False,
        }
        config = Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64)
        self.network = Gemma4AssistantForCausalLM(config).float()
        _randomise(self)
        for layer in self.network.model.layers:
            layer.layer_scalar.fill_(0.75)
        self._read = {}

    def _step(self, text, token, state=None):
        decoder = self.target[0].model
        if (known := tuple(text[:-1])) not in self._read:
            self._read[known] = decoder(torch.tensor([known]), return_shared_kv_states=True)
        read, seen = self._read[known], decoder.config.sliding_window - 1
        shared = dict(read.shared_kv_states)
        shared["sliding_attention"] = [one[:, :, -seen:] for one in shared["sliding_attention"]]
        state = read.last_hidden_state[:, -1:] if state is None else state
        return self.network(
            inputs_embeds=torch.cat([decoder.embed_tokens(torch.tensor([[token]])), state], -1),
            position_ids=torch.tensor([[len(known)]]),
            shared_kv_states=shared,
        )

    def first_guesses(self, text, start):
        ends = range(start + 1, len(text) + 1)
        return torch.cat([self._step(text[:end], text[end - 1]).logits[0] for end in ends])

    def logits(self, text, path):
        result = self._step(text, text[-1])
        for token in path:
            result = self._step(text, token, result.last_hidden_state)
        return result.logits[0, 0]

    def save(self, folder):
        self.network.save_pretrained(folder)


def teach(drafter, prompt, answer, steps):
    optimiser = torch.optim.Adam(drafter.parameters(), 0.01)
    for _ in range(steps):
        logits = drafter.first_guesses(prompt + answer[:-1], len(prompt))
        torch.nn.functional.cross_entropy(logits, torch.tensor(answer[1:])).backward()
        optimiser.step()
        optimiser.zero_grad()
    with torch.no_grad():
        for weights in drafter.parameters():
            weights.copy_(weights.bfloat16())
