"""Tiny random checkpoints, written by transformers, and backends over them."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from forerun import _native
from forerun.backends.segments import Segment, TokenTree
from forerun.runtime.loaders.base import MemoryPlan
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.runtime.model import Model
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.weights.packed.layout import PRECISIONS
from without_torch import HAS_TORCH, write_llama

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
FORMATS = ["q8", "q4", "bf16"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_byte_tokenizer(folder):
    """One token for each byte, then <|im_start|> as 256 and <|im_end|> as 257."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _spread(name, family):
    """The mean and the deviation of a tensor's values."""
    if family.startswith("gemma4") and "q_norm" in name:  # nothing else scales its scores
        return 0.25, 0.05
    if (
        family.startswith(("qwen3_5", "qwen3_next", "qwen4"))
        and "norm" in name
        and "linear" not in name
    ):
        return 0, 0.2
    if "norm" in name or "ln_" in name or name.endswith(("scale", "scalar", "sinks")):
        return 1, 0.2
    if name.endswith(("A_log", "dt_bias")):
        return -1.5, 1
    return 0, 0.5 if name.endswith(("conv1d.weight", "conv.conv.weight")) else 0.12


def make_checkpoint(
    folder, family="llama", *, noise=0.0, dtype="bfloat16", shard="1GB", edit=None, **changes
):
    config = {
        "vocab_size": 258,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": 256,
        "eos_token_id": 257,
        "pad_token_id": None,
    }
    if not HAS_TORCH and (family, dtype, shard, edit) == ("llama", "bfloat16", "1GB", None):
        write_llama(folder, config | changes, noise)
        write_byte_tokenizer(folder)
        return folder

    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config | changes))
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weights in model.named_parameters():
            weights.normal_(*_spread(name, family))
        for name, values in model.named_buffers():
            if name.endswith(("layer_scalar", "expert_bias")):
                values.copy_(values.normal_(*_spread(name, family)).bfloat16())
        for weights in model.parameters():
            weights.add_(noise * torch.randn_like(weights))
            weights.copy_(weights.bfloat16())
        if edit:
            edit(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    write_byte_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def backend_for(name, precision="q8", threads=2, pages=64, context=None, quantises_kv=False):
    model = Model.open(name)
    formats = PRECISIONS.get(precision) or model.checkpoint.own_precision(model.spec)
    loader = NativeLoader(model, formats, quantises_kv)
    loader.context = context or loader.usual_context
    return loader.load(MemoryPlan(loader.context, pages), _native.Pool(threads))


def read(backend, sequence, tokens, outputs=0):
    """Computes and commits a chain."""
    backend.kv.reserve(sequence, backend.kv.length(sequence) + len(tokens))
    result = backend.forward([Segment(sequence, TokenTree.chain(tokens), outputs)])
    backend.kv.commit(sequence, range(len(tokens)))
    return np.asarray(
        result.logits[:outputs].cpu() if hasattr(result.logits, "cpu") else result.logits[:outputs]
    )


def logits_of(backend, tokens, chunk=None):
    """The logits after each token, read in chunks."""
    chunk = chunk or len(tokens)
    chunks = [tokens[start : start + chunk] for start in range(0, len(tokens), chunk)]
    with backend.kv.scratch(len(tokens)) as sequence:
        return np.concatenate([read(backend, sequence, some, len(some)) for some in chunks])


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def assert_idle(engine):
    assert not engine.has_work
    drafters = [one for one in engine.speculator.proposers if isinstance(one, DraftModelProposer)]
    for backend in (engine.target, *(drafter.runner.backend for drafter in drafters)):
        assert backend.kv.pool.free == backend.kv.pool.total


def watch_commits(backend):
    """Lists each path that the backend is told to keep."""
    paths, commit = [], backend.kv.commit
    backend.kv.commit = lambda sequence, kept: (paths.append(list(kept)), commit(sequence, kept))
    return paths


def has_side_branch(path):
    return path != list(range(len(path)))
