"""The PyTorch backend on the CPU, also in the manner of a GPU: static shapes, logits as tensors."""

import copy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import (
    MEDIUM,
    SMALL,
    assert_idle,
    edit_json,
    logits_of,
    make_checkpoint,
    random_tokens,
    read,
)
from families import FAMILIES
from forerun import LLM, ForerunError, SamplingParams
from forerun.backends.pytorch import devices, products
from forerun.backends.pytorch import torch_backend as backend_module
from forerun.backends.pytorch.chain_runner import ChainRunner
from forerun.backends.segments import Segment, TokenTree
from forerun.runtime import placement
from gguf_files import write_gguf
from loaded import Loaded
from references import reference, reference_logits, relative_error
from serving import serving

TOKENS = random_tokens(100)
GREEDY = SamplingParams(max_tokens=40, ignore_eos=True)
OTHERS = {
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "gemma2": {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 2.0},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 8},
    "bloom": {},
}


@pytest.fixture(params=["cpu", "like a gpu"])
def manner(request, monkeypatch):
    monkeypatch.setattr(backend_module, "is_accelerator", lambda _: request.param != "cpu")


def on_torch(model, **options):
    return Loaded(model, backend="torch", device="cpu", **options)


@pytest.mark.usefixtures("manner")
@pytest.mark.parametrize("family", FAMILIES | OTHERS)
def test_chunks_batches_and_trees_agree_with_transformers(tmp_path, family):
    make_checkpoint(tmp_path, family, **copy.deepcopy((FAMILIES | OTHERS)[family]))
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation="eager"
    )
    expected = reference_logits(model, TOKENS)
    backend = on_torch(tmp_path, draft="none").target
    assert isinstance(backend.runner, ChainRunner) == (family == "bloom")
    assert relative_error(logits_of(backend, TOKENS, 37), expected) < 1e-4

    kv, lengths = backend.kv, {"short": 20, "long": 62}
    for slots in (1, 33, 67):  # so that their pages alternate
        for sequence in lengths:
            kv.reserve(sequence, slots)
    backend.forward([Segment(s, TokenTree.chain(TOKENS[:n]), 0) for s, n in lengths.items()])
    for sequence, length in lengths.items():
        kv.commit(sequence, range(length))
    tree = TokenTree([TOKENS[62], 9, TOKENS[63], 9, TOKENS[64]], [-1, 0, 0, 1, 2])
    result = backend.forward(
        [Segment("short", TokenTree.chain(TOKENS[20:21]), 1), Segment("long", tree, 3)]
    )
    found = [result.logits[row] for row in (0, 1, 3)]
    kv.commit("long", [0, 2, 4])
    found += [*read(backend, "long", TOKENS[65:66], 1)]
    assert relative_error(np.array(found), expected[[20, 63, 64, 65]]) < 1e-4


@pytest.mark.usefixtures("manner")
@pytest.mark.parametrize("verify", ["coupled", "rejection"])
@pytest.mark.parametrize("length", [3, "auto"])
def test_a_batch_with_a_draft_model_gives_plain_decodings_tokens(
    tiny, tiny_sibling, verify, length
):
    prompts = [TOKENS[:size] for size in (3, 40, 90)]
    expected = [
        on_torch(tiny, draft="none").generate(prompt, GREEDY).token_ids for prompt in prompts
    ]
    llm = on_torch(tiny, draft=[tiny_sibling, "lookup"], draft_tokens=length, verify=verify)
    answers = llm.generate(prompts, GREEDY)
    assert [answer.token_ids for answer in answers] == expected
    assert all(answer.stats.accepted_tokens for answer in answers)
    sampled = SamplingParams(max_tokens=9, ignore_eos=True, temperature=1, logprobs=2)
    assert [len(one.top) for one in llm.generate(prompts[0], sampled).logprobs] == [2] * 9
    assert_idle(llm.engine)


@pytest.mark.parametrize(
    ("target", "draft"), [("openai-community/gpt2", "distilbert/distilgpt2"), (MEDIUM, SMALL)]
)
def test_greedy_tokens_are_those_of_transformers_generate(target, draft):
    llm = on_torch(target, draft=draft, draft_tokens=3)
    prompt = llm.runtime.model.tokenizer.encode("The three longest rivers in the world are")
    expected = reference(target).generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=24
    )
    answer = llm.generate(prompt, SamplingParams(max_tokens=24, temperature=0))
    assert answer.token_ids == expected[0, len(prompt) :].tolist()
    assert 0 < answer.stats.accepted_tokens < answer.stats.drafted_tokens
    assert llm.target.description == "PyTorch fp32 on cpu"


def test_backends_can_be_mixed(tiny, tmp_path):
    other = make_checkpoint(tmp_path / "other", "gpt2")
    native = LLM(tiny, draft=other, draft_tokens=2, device="cpu")
    assert native.backend.startswith("native q8")
    assert (
        native.generate("Hi", GREEDY).token_ids
        == LLM(tiny, device="cpu").generate("Hi", GREEDY).token_ids
    )
    file = write_gguf(tiny, tmp_path / "tiny.gguf")
    assert on_torch(tiny, draft=file, draft_tokens=2).generate("Hi", GREEDY).stats.acceptance > 0.9


def test_the_server_runs_an_architecture_that_is_not_native(tmp_path):
    with serving(make_checkpoint(tmp_path, "gpt2"), "--device", "cpu") as server:
        assert "PyTorch fp32 on cpu" in server.log
        schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["only this"]}}}
        assert server.chat(response_format=schema).choices[0].message.content == '"only this"'


def test_auto_takes_a_gpu_unless_the_precision_is_native(tiny, monkeypatch):
    monkeypatch.setattr(placement, "_sees_a_gpu", lambda: True)
    assert LLM(tiny).backend.startswith("PyTorch")
    for options in ({"precision": "q8"}, {"backend": "native"}, {"device": "cpu"}):
        assert LLM(tiny, **options).backend.startswith("native")


def test_weights_that_outgrow_one_gpu_get_all_of_them(monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda _: 100)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    counts = [
        len(devices.enough_devices(torch.device(name), size))
        for name, size in (("cuda", 50), ("cuda", 150), ("cuda:1", 150))
    ]
    assert counts == [1, 2, 1]


def test_the_native_path_imports_no_torch(tiny):
    running = f"forerun.LLM({str(tiny)!r}, device='cpu').generate([1])"
    program = f"import sys, forerun; {running}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        *(
            ({"model_type": name}, f"'{name}' keeps a state.*cannot be rolled back")
            for name in ("mamba", "jamba", "rwkv")
        ),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "rolled back"),
        ({"model_type": "t5"}, "'t5' is not a causal language model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Code"}}, "own code is never run"),
        ({"num_hidden_layers": 3}, "layers.2.* is missing"),
        ({"intermediate_size": 97}, "has the wrong shape"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_name(tiny, tmp_path, changes, reason):
    folder = shutil.copytree(tiny, tmp_path / "model")
    if changes.get("model_type") == "rwkv":
        (folder / "config.json").write_text("{}")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ForerunError, match=reason):
        on_torch(folder)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"backend": "torch", "precision": "q4"}, "q4 runs only on the native backend"),
        ({"backend": "native", "precision": "fp32"}, "needs PyTorch"),
        ({"backend": "torch", "draft": "self"}, "needs the native backend"),
        ({"backend": "torch", "memory": "100KB"}, "memory limit"),
        ({"device": "cuda:99"}, "sees no device cuda:99"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_options_that_do_not_go_together(tiny, options, reason):
    with pytest.raises(ForerunError, match=reason):
        LLM(tiny, **options)


def test_without_torch_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "has_torch", lambda: False)
    with pytest.raises(ForerunError, match=r"'gpt2' needs the PyTorch backend.*\.\[torch\]"):
        LLM(make_checkpoint(tmp_path, "gpt2"))


@pytest.mark.parametrize("bias", [False, True])
def test_either_order_of_a_product_gives_the_same(bias):
    layer, values = torch.nn.Linear(5, 3, bias), torch.randn(2, 4, 5)
    assert torch.allclose(products._weights_first(layer, values), layer(values), atol=1e-6)
