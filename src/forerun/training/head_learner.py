"""Trains an EAGLE-3 draft head, and writes it in the format of the speculators package."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.backends.pytorch.head_network import DraftHeadNetwork
from forerun.errors import ModelError
from forerun.models.eagle3 import TAPS_KEY, read_draft_head_spec
from forerun.runtime.runtime import Runtime
from forerun.training.dataset import Dataset, Example
from forerun.training.head_initialisation import (
    initial_weights,
    start_operations,
    token_counts,
    unit_rms,
)
from forerun.training.unrolling import PackedRows, unrolled
from forerun.weights.checkpoint import CONFIG, FREQUENT
from forerun.weights.locator import Locator
from forerun.weights.packed.layout import PRECISIONS, DraftHeadLayout
from forerun.weights.safetensors.transformers_names import SPECULATORS_PREFIX, head_tensor_names

_ATTENTION_HEAD_DIM = 64
_MLP_RATIO = 2  # the MLP's width over the hidden size
_WINDOW = 1024  # tokens of sliding attention
# So high that RoPE barely rotates most of an attention head's pairs, which copying needs.
_ROPE_THETA = 1e13
_MAX_DRAFT_VOCABULARY = 65536  # tokens in the draft vocabulary
# The native backend scores only this many tokens, and those near the text, to keep drafting cheap.
_FREQUENT_TOKENS = 6144
# A training step scores only this many common tokens, and those in its own texts and labels.
_COMMON_TOKENS = 2048
# The fraction of the chains that is unrolled to a second step, and of those, to a third.
_UNROLL_SHARES = (0.3, 0.5)
_HIDDEN_LOSS_WEIGHT = 2.0  # relative to the cross-entropy
# Divided by the square root of the hidden size. Three times this rate fits the training prompts
# better, and other prompts worse.
_LEARNING_RATE = 0.006
_LABEL_TEMPERATURE = 0.7  # sharpens the target's distribution


def _choose_taps(layers: int) -> tuple[int, ...]:
    """The target's layers whose inputs the draft head reads.

    An early layer identifies the token. The others are late, since a small draft head cannot redo
    the work of the last layers.
    """
    return tuple(sorted({min(2, layers - 1), layers * 3 // 4, layers - 1}))


def _freeze_rows(rows: slice, weights: Tensor) -> None:
    """Zeroes the gradient of the rows that are wired to copy.

    Training would wear copying away, though it pays most on texts unlike the training data.
    """
    assert weights.grad is not None
    weights.grad[rows] = 0


class HeadLearner:
    """The `Learner` of a new EAGLE-3 draft head."""

    data_share = 0.55
    labels_per_step = 384
    max_epochs = 8
    network: DraftHeadNetwork

    def __init__(self, runtime: Runtime) -> None:
        target, layers, hidden = (
            runtime.target,
            runtime.loader.layers,
            runtime.loader.hidden,
        )
        self.taps = _choose_taps(layers)
        self._tables = [torch.from_numpy(target.table(role)) for role in ("embedding", "head")]
        if hidden % 2 or any(table.shape != (target.vocabulary, hidden) for table in self._tables):
            raise ModelError(
                f"the embeddings of {runtime.model.name} differ in size from its hidden states, "
                "which a head cannot bridge; use --kind distill"
            )
        self._config = _config(runtime, self.taps)
        self._spec = read_draft_head_spec(self._config, layers)
        self._layout = DraftHeadLayout(self._spec, PRECISIONS["bf16"])
        self.weights = self._layout.size // 2
        self.start_operations = start_operations(self._spec)
        self.hidden_state_bytes = 2 * (len(self.taps) + 1) * hidden

    def start(self, training: Dataset, device: torch.device) -> torch.optim.Optimizer:
        spec = self._spec
        counts = token_counts(training, spec.vocabulary)
        # Among tokens that never came up, the lower ids tend to be the more common.
        ranked = counts.argsort(descending=True, stable=True).to(device)
        self._common, self._outputs = ranked[:_COMMON_TOKENS], ranked[: spec.outputs].sort().values
        self._frequent = ranked[: min(_FREQUENT_TOKENS, spec.outputs)].tolist()
        embedding, outputs = (table.to(device) for table in self._tables)
        weights, self._bases, wired = initial_weights(spec, training, embedding, outputs, counts)
        del self._tables
        weights["head"] = self._bases.outputs[self._outputs]
        self.network = DraftHeadNetwork(spec, weights, spec.context)
        for role in ("embedding", "head"):
            self.network.roles[role].requires_grad_(False)
        for role, rows in wired.items():
            self.network.roles[role].register_post_accumulate_grad_hook(partial(_freeze_rows, rows))
        tuned = [weights for weights in self.network.parameters() if weights.requires_grad]
        rate = _LEARNING_RATE / spec.hidden**0.5
        return torch.optim.AdamW(tuned, rate, (0.9, 0.98), weight_decay=0, fused=True)

    def loss(self, examples: Sequence[Example]) -> Tensor:
        """Cross-entropy with the target's distribution, plus distance from its hidden state."""
        # Random windows stop the draft head relying on a text's start, which a long prompt hides.
        windows = torch.randint(32, _WINDOW * 3 // 2, (len(examples),)).clamp(max=_WINDOW)
        finals, labels = self._run(examples, windows.tolist(), _UNROLL_SHARES)
        choices, chances, wanted = (
            torch.cat([getattr(example, field) for example in examples]).to(finals.device)
            for field in ("choices", "chances", "finals")
        )
        scored, columns = torch.cat(
            [
                choices.flatten(),
                self._common,
                *(example.tokens.to(finals.device) for example in examples),
            ]
        ).unique(return_inverse=True)
        scores = (finals @ self._bases.outputs[scored].T).log_softmax(1)
        scores = scores.gather(1, columns[: choices.numel()].view_as(choices)[labels])
        chances = (chances.log() / _LABEL_TEMPERATURE).softmax(1)
        distances = (
            unit_rms(finals) - unit_rms(wanted.float() @ self._bases.finals)[labels]
        ).square()
        loss: Tensor = (
            _HIDDEN_LOSS_WEIGHT * distances.mean() - (scores * chances[labels]).sum(1).mean()
        )
        return loss

    def hits(self, examples: Sequence[Example]) -> Tensor:
        finals, labels = self._run(examples, [_WINDOW] * len(examples), ())
        guesses, labels = self._outputs[self.network.scores(finals).argmax(1)].cpu(), labels.cpu()
        top_choices = torch.cat([example.choices[:, 0] for example in examples])[labels]
        return (guesses == top_choices)[
            torch.cat([example.draftable for example in examples])[labels]
        ]

    def texts(self) -> Mapping[str, str]:
        return {
            CONFIG: json.dumps(self._config, indent=2) + "\n",
            FREQUENT: json.dumps({"tokens": self._frequent}),
        }

    def tensors(self) -> Mapping[str, Tensor]:
        spec, ids = self._spec, self._outputs.cpu()
        roles: dict[str, Tensor] = dict(self.network.roles)
        roles["fuse"] = roles["fuse"].detach() @ self._bases.taps.T
        names = head_tensor_names(spec, SPECULATORS_PREFIX)
        tensors = {
            Locator(spec, names).slice_of(tensor).name: roles[role].bfloat16()
            for role, tensor in self._layout.tensors.items()
        }
        if spec.outputs < spec.vocabulary:
            tensors["d2t"] = ids - torch.arange(len(ids))
            tensors["t2d"] = torch.zeros(spec.vocabulary, dtype=torch.bool).index_fill(0, ids, True)
        return tensors

    def _run(
        self, examples: Sequence[Example], windows: Sequence[int], shares: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        """Returns the final hidden states of all depths, and the index of the label of each."""
        rows = PackedRows(examples, windows, self.network.device)
        hidden = self.network.fuse(rows.taps.float() @ self._bases.taps)
        finals, labels = zip(*unrolled(self.network, rows, hidden, shares), strict=True)
        return torch.cat(finals), torch.cat(labels)


def _config(runtime: Runtime, taps: Sequence[int]) -> dict[str, Any]:
    loader, checkpoint = runtime.loader, runtime.model.checkpoint
    heads = 1 if loader.hidden % _ATTENTION_HEAD_DIM else loader.hidden // _ATTENTION_HEAD_DIM
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "dtype": "bfloat16",
        "draft_vocab_size": min(loader.vocabulary, _MAX_DRAFT_VOCABULARY),
        "norm_before_residual": False,
        TAPS_KEY: list(taps),
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": loader.vocabulary,
            "hidden_size": loader.hidden,
            "intermediate_size": _MLP_RATIO * loader.hidden,
            "num_hidden_layers": 1,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": loader.hidden // heads,
            "hidden_act": "silu",
            "max_position_embeddings": loader.context,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_THETA},
            # The draft head is trained on short texts, and cannot tell many more tokens apart.
            "layer_types": ["sliding_attention"],
            "sliding_window": _WINDOW,
        },
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {
                "name_or_path": None if runtime.model.is_gguf else checkpoint.identity,
                "architectures": runtime.model.config.get("architectures") or [],
            },
        },
    }
