"""Random weights of a real model's shape, and a head whose acceptance is scripted."""

import json
import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from forerun.backends.pass_result import PassResult
from forerun.backends.pytorch.devices import upload
from forerun.backends.segments import Segment
from forerun.models.eagle3 import read_draft_head_spec
from forerun.runtime.loaders.torch_loaders import TorchLoader
from forerun.speculation.draft import Draft
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.speculation.runners.draft_runner import each_node
from forerun.speculation.speculator import Speculator
from forerun.weights.checkpoint import CONFIG, TOKENIZER
from forerun.weights.locator import Locator
from forerun.weights.packed.layout import PRECISIONS, DraftHeadLayout
from forerun.weights.safetensors.folder import WEIGHTS
from forerun.weights.safetensors.transformers_names import SPECULATORS_PREFIX, head_tensor_names

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
FULL_SIZE = LLAMA_3_8B | {"rope_theta": 500000.0, "dtype": "bfloat16"}
TINY = FULL_SIZE | {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32,
}
# As in the published EAGLE-3 heads for Llama 3.
_HEAD_OUTPUTS = 32000


def write_target(folder: Path, shape: Mapping[str, Any]) -> None:
    """Everything but the weights."""
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(shape))
    words = {str(token): token for token in range(shape["vocab_size"])}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words)).save(str(folder / TOKENIZER))


def write_head(folder: Path, shape: Mapping[str, Any], device: str) -> None:
    """One layer of the target's shape."""
    folder.mkdir()
    outputs = min(_HEAD_OUTPUTS, shape["vocab_size"])
    layer = {**shape, "num_hidden_layers": 1}
    config = {"draft_vocab_size": outputs, "transformer_layer_config": layer}
    (folder / CONFIG).write_text(json.dumps(config))
    spec = read_draft_head_spec(config, shape["num_hidden_layers"])
    names, tensors = head_tensor_names(spec, SPECULATORS_PREFIX), {}
    for tensor in DraftHeadLayout(spec, PRECISIONS["bf16"]).distinct_tensors:
        values = torch.randn(tensor.shape, device=device) * 0.02 + (len(tensor.shape) == 1)
        tensors[Locator(spec, names).slice_of(tensor).name] = values.bfloat16().cpu()
    save_file(tensors | {"d2t": torch.zeros(outputs, dtype=torch.int64)}, folder / WEIGHTS)


class RandomLoader(TorchLoader):
    """Makes the weights on the device, which spares writing and reading 16 GB."""

    network: Any

    def load_network(self, context: int) -> Any:
        factory: Any = transformers.AutoModelForCausalLM
        with self._devices[0]:
            self.network = factory.from_config(self._outline.config, dtype=self._dtype)
        return self.network.eval().requires_grad_(False)


def script_acceptance(
    speculator: Speculator, answers: Mapping[tuple[int, ...], Sequence[int]], acceptance: float
) -> None:
    """The head runs in full. Then its first guess at each place is made right by that chance.

    Its other guesses are never right, and it is as sure of a wrong guess as of a right one. A real
    head does better in both. `answers` has plain decoding's answer to each prompt.
    """
    proposer = speculator.proposers[-1]
    assert isinstance(proposer, DraftModelProposer)
    forward, luck, levels = proposer.runner.forward, random.Random(0), list[float]()
    guesses = {
        prompt: [token ^ (luck.random() >= acceptance) for token in answer]
        for prompt, answer in answers.items()
    }

    def scripted(wanted: Mapping[Draft, Sequence[int]], segments: Sequence[Segment]) -> PassResult:
        result, places = forward(wanted, segments), []
        logits = result.logits
        for row, (draft, node) in enumerate(each_node(wanted)):
            tokens, length = draft.sequence.tokens, draft.sequence.prompt_length
            guess = guesses[tuple(tokens[:length])][len(tokens) - length + draft.depths[node]]
            places.append(row * logits.shape[1] + guess)
        if not levels:  # the logit at which it states that very chance
            odds = math.log(acceptance / (1 - acceptance))
            levels.append(float(logits[0].topk(7).values.logsumexp(0)) + odds)
        logits.view(-1).index_fill_(0, upload(places, logits.device), levels[0])
        return result

    proposer.runner.forward = scripted  # type: ignore[method-assign]
