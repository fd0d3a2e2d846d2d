"""Whole tiny models on the Triton kernels."""

import copy
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import GridExecutor

from checkpoints import has_side_branch, logits_of, make_checkpoint, random_tokens, watch_commits
from families import FAMILIES
from forerun import Drafter, Proposal, SamplingParams
from forerun.backends.pytorch import device_result, devices
from forerun.backends.triton import matmul, ranking
from forerun.runtime import speculators
from gpus import DEVICE, hurry_the_interpreter
from heads import make_head, watch
from loaded import Loaded
from references import reference, reference_logits, relative_error
from scripted import flat_to_eight

TOKENS = random_tokens(70)
TINY = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
LAYERS = {"qwen2": 2, "smollm3": 2}  # those whose layers differ


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch, request):
    monkeypatch.setenv("FORERUN_TRITON", "1")
    hurry_the_interpreter(monkeypatch.setattr, checks="self_check" in request.node.name)
    if DEVICE == "cpu":  # there is nothing to compile; the benchmark's test still warms up
        monkeypatch.setattr(speculators, "warm_up", scripted_seconds)


def scripted_seconds(backend, _clock):
    return {size: flat_to_eight(size) for size in backend.padded_sizes or [1]}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_checkpoint(
        tmp_path_factory.mktemp("target"), **TINY, num_hidden_layers=1 + (DEVICE == "cuda")
    )


def on_triton(model, **options):
    options = {"precision": "fp32", "memory": "64MB", "context": 32} | options
    return Loaded(model, backend="torch", device=DEVICE, **options)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_logits_agree_with_transformers(tmp_path, family):
    config = TINY | copy.deepcopy(FAMILIES[family]) | {"num_hidden_layers": LAYERS.get(family, 1)}
    changes = {"qwen2": {"sliding_window": 5}, "smollm3": {"no_rope_layer_interval": 2}}
    make_checkpoint(tmp_path, family, **config | changes.get(family, {}))
    backend, tokens = on_triton(tmp_path, draft="none").target, TOKENS[:11]
    assert backend.description.startswith("Triton fp32")
    expected = reference_logits(reference(tmp_path), tokens)
    assert relative_error(logits_of(backend, tokens, 8), expected) < 1e-4


class Branching(Drafter):
    """Hides the true tokens on a side branch."""

    def __init__(self, answer):
        self.answer = answer

    def propose(self, requests):
        coming = ([*self.answer[len(one.tokens) - one.prompt_length :], 0] for one in requests)
        return [Proposal([a ^ 1, a, b], [-1, -1, 1], [0.9, 0.9, 0.9]) for a, b, *_ in coming]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 1}], ids=str)
def test_speculation_gives_plain_decodings_tokens_and_logprobs(target, options):
    params = SamplingParams(max_tokens=7, ignore_eos=True, logprobs=2, **options)
    precision = "fp16" if DEVICE == "cpu" else "bf16"
    plain = on_triton(target, draft="none", precision=precision).generate(TOKENS[:2], params)
    llm = on_triton(target, draft=Branching(plain.token_ids), precision=precision)
    kept = watch_commits(llm.target)
    assert llm.generate([TOKENS[:2], TOKENS[5:8]], params)[0].logprobs == plain.logprobs
    assert any(map(has_side_branch, kept))
    llm = on_triton(target, draft=target, draft_tokens=3, precision=precision)
    answer = llm.generate(TOKENS[:2], params)
    assert (answer.logprobs, answer.stats.acceptance) == (plain.logprobs, 1)


@pytest.mark.parametrize("options", [{}, {"norm_before_residual": True, "norm_output": True}])
def test_a_head_guesses_as_it_does_on_plain_pytorch(target, tmp_path, monkeypatch, options):
    head, params, seen = (
        make_head(tmp_path, taps=[0, 1], **options),
        SamplingParams(max_tokens=4),
        {},
    )
    for switch in ("1", "0"):
        monkeypatch.setenv("FORERUN_TRITON", switch)
        llm = on_triton(target, draft=head, draft_tokens=2)
        [backend] = llm.runtime.drafters.backends().values()
        assert backend.description.startswith("Triton") == (switch == "1")
        seen[switch] = watch(llm)
        llm.generate(TOKENS[:3], params)
    ours, theirs = (np.array([logits for *_, logits in some]) for some in seen.values())
    assert (np.isfinite(ours) == np.isfinite(theirs)).all()
    # On a GPU, a head is always bf16.
    bound = 1e-4 if DEVICE == "cpu" else 0.03
    assert relative_error(ours[np.isfinite(ours)], theirs[np.isfinite(ours)]) < bound


class Traffic(TorchFunctionMode):
    """Counts the calls that wait for a GPU, and those that copy to one."""

    WAITING = ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__")

    def __init__(self):
        super().__init__()
        self.counts, self.paused = Counter(), False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not self.paused:
            self.counts["waits"] += name in self.WAITING
            self.counts["uploads"] += "non_blocking" in kwargs
        return function(*args, **kwargs)


@pytest.mark.parametrize("verify", ["coupled", "rejection"])
@pytest.mark.parametrize("requests", [1, 3])
def test_a_round_waits_once_for_the_target_and_once_for_each_level(
    target, tmp_path, monkeypatch, verify, requests
):
    traffic, launch = Traffic(), GridExecutor.__call__

    def interpreted(*args, **kwargs):
        traffic.paused = True
        launch(*args, **kwargs)
        traffic.paused = False

    monkeypatch.setattr(GridExecutor, "__call__", interpreted)
    monkeypatch.setattr(device_result, "synchronize", lambda _: traffic.counts.update(["waits"]))
    llm = on_triton(
        target, draft=[make_head(tmp_path, taps=[0]), "lookup"], draft_tokens=2, verify=verify
    )
    params = SamplingParams(max_tokens=99, ignore_eos=True, temperature=1, top_p=0.9, logprobs=8)
    llm.engine.add_request(*(llm.runtime.chat.request([n, 7], params) for n in range(requests)))
    llm.engine.step()
    with traffic, warnings.catch_warnings(record=True, action="always") as caught:
        if DEVICE == "cuda":  # there PyTorch itself reports every wait
            torch.cuda.set_sync_debug_mode("warn")
        llm.engine.step()
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert llm.engine.counts.drafted_at == {0: requests, 1: requests}
    assert traffic.counts["waits"] == 1 + 2
    assert sum("called a synchronizing" in str(one.message) for one in caught) == 3 * (
        DEVICE == "cuda"
    )
    # Small tables of options, whose number does not grow with the batch.
    assert traffic.counts["uploads"] == {"coupled": 22, "rejection": 37}[verify]


def faulty(monkeypatch, spoil):
    logits = matmul.logits
    monkeypatch.setattr(matmul, "logits", lambda *given: spoil(logits(*given)))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda logits: logits, None),
        (lambda logits: logits.flip(1), "self-check, as their logits differ from transformers'"),
        (lambda logits: logits + 1e-5 * len(logits), "self-check, as a row's logits changed"),
        (lambda logits: 1 / 0, "failed with ZeroDivisionError: division by zero"),
    ],
)
def test_the_self_check_gives_its_reason_and_the_plain_path_runs(
    target, monkeypatch, caplog, spoil, reason
):
    faulty(monkeypatch, spoil)
    llm = on_triton(target, draft="none", context=3 if DEVICE == "cpu" else 80)
    assert llm.target.exact == (reason is None)
    assert [reason in message for message in caplog.messages] == [True] * bool(reason)
    expected = reference_logits(reference(target), TOKENS[:2])
    assert relative_error(logits_of(llm.target, TOKENS[:2]), expected) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "phi3", "gemma3_text"])
def test_other_architectures_are_told_so(tmp_path, caplog, family):
    llm = on_triton(make_checkpoint(tmp_path, family, head_dim=16), draft="none")
    assert llm.target.description.startswith("PyTorch")
    assert f"they lack the architecture '{family}'" in caplog.text


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_auto_precision_avoids_emulated_bf16(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.chosen_dtype("auto", torch.device("cuda"), torch.bfloat16) == dtype
    assert devices.chosen_dtype("bf16", torch.device("cuda"), torch.bfloat16) == torch.bfloat16


def test_the_self_check_makes_a_token(target, monkeypatch, caplog):
    def unlaunchable(*_):
        raise SyntaxError("duplicate argument")

    monkeypatch.setattr(ranking, "summarise", unlaunchable)
    llm = on_triton(target, draft="none", context=3 if DEVICE == "cpu" else 80)
    assert (llm.target.exact, "duplicate argument" in caplog.text) == (False, True)
    assert llm.generate([1], SamplingParams(max_tokens=1)).token_ids
