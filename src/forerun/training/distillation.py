"""Distillation: a small model learns the target's distribution over the target's own answers."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from forerun.backends.pytorch import devices, network
from forerun.errors import ModelError
from forerun.kv.prefix_cache import common_length
from forerun.runtime.model import Model
from forerun.training.dataset import Dataset, Example
from forerun.training.rounding import round_for_q4
from forerun.training.translated_examples import translated
from forerun.weights.checkpoint import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from forerun.weights.safetensors.folder import Folder

# Relative to the weights' root mean square, which differs tenfold between families. At three times
# this rate, SmolLM2-135M learnt a fifth less, and at nine times, nothing.
_LEARNING_RATE = 4e-4
_COPIED_FILES = (
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    CHAT_TEMPLATE,
)


class Student:
    """The `Learner` of a small model that is tuned toward the target."""

    # Feeding the target's hidden states to SmolLM2-135M did not raise its acceptance.
    taps: tuple[int, ...] = ()
    hidden_state_bytes = 0
    start_operations = 0.0
    data_share = 0.58
    labels_per_step = 320
    max_epochs = 3
    network: Any

    def __init__(self, model: Model, target: Model) -> None:
        if not isinstance(model.checkpoint, Folder):
            raise ModelError(f"{model.name} is quantised; distil its safetensors checkpoint")
        self._transcoder = model.transcoder_for(target)
        self._model, self._folder = model, model.checkpoint
        self._outline = network.ModelOutline(model.name, model.config)
        self.weights = self._outline.parameters
        self._folder.weight_files()

    def start(self, training: Dataset, device: torch.device) -> torch.optim.Optimizer:
        self.network = network.load(self._outline, self._folder, torch.float32, [device], 0)
        self.network.requires_grad_(True)
        # Eager attention keeps every score for the backward pass: gigabytes, after a long prompt.
        with contextlib.suppress(ValueError), network.quietly():
            self.network.set_attn_implementation("sdpa")
        # Most tokens never occur in so little data, and their rows would only be pushed down.
        # Training these two matrices too gave an acceptance of 47.6%, against 47.5%.
        self.network.get_input_embeddings().requires_grad_(False)
        self.network.get_output_embeddings().requires_grad_(False)
        tuned = [weights for weights in self.network.parameters() if weights.requires_grad]
        sizes = [weights.detach().square().mean().sqrt() for weights in tuned if weights.dim() > 1]
        rate = _LEARNING_RATE * float(torch.stack(sizes).median())
        return torch.optim.AdamW(tuned, rate, (0.9, 0.98), weight_decay=0, fused=True)

    def loss(self, examples: Sequence[Example]) -> torch.Tensor:
        examples = self._in_student_tokens(examples)
        with devices.mixed_precision(self.network.device):
            scores = self._logits(examples).float().log_softmax(1)
        choices = torch.cat([example.choices for example in examples]).long().to(scores.device)
        chances = torch.cat([example.chances for example in examples]).to(scores.device)
        chances = chances * (choices < scores.shape[1]) / chances.sum(1, keepdim=True)
        return -(scores.gather(1, choices.clamp(max=scores.shape[1] - 1)) * chances).sum(1).mean()

    def hits(self, examples: Sequence[Example]) -> torch.Tensor:
        examples = self._in_student_tokens(examples)
        top_choices = torch.cat([example.choices[:, 0] for example in examples])
        with devices.mixed_precision(self.network.device):
            right = self._logits(examples).argmax(1).cpu() == top_choices
        return right[torch.cat([example.draftable for example in examples])]

    def round_to_q4(
        self, tensors: Mapping[str, torch.Tensor], batches: Iterable[Sequence[Example]]
    ) -> None:
        """Loads `tensors` as the weights, and rounds them to q4, calibrated on `batches`."""
        self.network.load_state_dict(tensors, strict=False)  # a tied matrix is listed once
        round_for_q4(self.network.get_decoder(), lambda: [self.hits(batch) for batch in batches])

    def texts(self) -> Mapping[str, str]:
        config = {key: value for key, value in self._model.config.items() if key != "torch_dtype"}
        texts = {
            name: text for name in _COPIED_FILES if (text := self._folder.text(name)) is not None
        }
        return texts | {CONFIG: json.dumps(config | {"dtype": "bfloat16"}, indent=2)}

    def tensors(self) -> Mapping[str, torch.Tensor]:
        # A tied matrix is listed once, under the name that transformers expects.
        return {name: weights.bfloat16() for name, weights in self.network.named_parameters()}

    def _in_student_tokens(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Converts examples, which are stored in the target's tokens to suit any student."""
        if self._transcoder:
            examples = [translated(example, self._transcoder) for example in examples]
        return [_truncated_to_context(example, self._outline.context) for example in examples]

    def _logits(self, examples: Sequence[Example]) -> torch.Tensor:
        """The logits at each label. The examples are packed behind one copy of their prefix."""
        texts = [example.tokens[:-1].tolist() for example in examples]
        shared = common_length(min(texts), max(texts))
        tokens, positions = texts[0][:shared], list(range(shared))
        owners, labelled = [-1] * shared, []
        for index, (text, example) in enumerate(zip(texts, examples, strict=True)):
            at = example.positions
            labelled.append(torch.where(at < shared, at, at - shared + len(tokens)))
            tokens += text[shared:]
            positions += range(shared, len(text))
            owners += [index] * (len(text) - shared)
        device = self.network.device
        ids, owner = torch.tensor([tokens], device=device), torch.tensor(owners, device=device)
        visible = ((owner[:, None] == owner) | (owner < 0)).tril()
        hidden = self.network.get_decoder()(
            input_ids=ids.where(ids < self._outline.vocabulary, 0),
            position_ids=torch.tensor([positions], device=device),
            attention_mask=torch.where(visible, 0.0, -1e30)[None, None],
            use_cache=False,
        ).last_hidden_state[0]
        logits: torch.Tensor = self.network.get_output_embeddings()(hidden[torch.cat(labelled)])
        return logits


def _truncated_to_context(example: Example, context: int) -> Example:
    """Drops tokens from an example's start until it fits in the student's context."""
    cut = max(len(example.tokens) - context, 0)
    kept = example.positions >= cut
    return example._replace(
        tokens=example.tokens[cut:],
        prompt_length=example.prompt_length - cut,
        positions=example.positions[kept] - cut,
        choices=example.choices[kept],
        chances=example.chances[kept],
    )
