"""DFlash and DSpark against their makers' packages, and within the engine."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from block_drafters import (
    BLOCK,
    DFLASH_2,
    DSPARK,
    PERIOD,
    BlockDrafter,
    copying_drafter,
    cycle,
    make_cycling_target,
    sliding,
    watch_blocks,
)
from block_references import BlockReference, GemmaDSpark, SpecForgeReference, ZLabReference
from checkpoints import assert_idle, has_side_branch, make_checkpoint, random_tokens, watch_commits
from forerun import LLM, ForerunError, SamplingParams
from forerun.cli.app import run
from forerun.config import parse_drafters
from forerun.runtime.drafters import block_drafter
from forerun.weights.packed.layout import PRECISIONS
from gguf_files import write_gguf
from loaded import Loaded
from outcomes import any_params, outcome
from references import relative_error
from scripted import CLOCK, flat_to_eight, flat_to_three

GREEDY = SamplingParams(max_tokens=6, ignore_eos=True)
# Keys and values are rounded to f16, which alone gives about a tenth of this.
CLOSE = 5e-3
# The cycling target's ten choices become one, so that a drafter is sure of it.
ONE_OF_TEN = dict.fromkeys(range(PERIOD), 10)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def cycling(tmp_path_factory):
    return make_cycling_target(tmp_path_factory.mktemp("cycling"))


@pytest.fixture
def unrounded(monkeypatch):
    monkeypatch.setattr(block_drafter, "_BLOCK_PRECISION", PRECISIONS["bf16"])


@pytest.fixture
def errors():
    """The largest error of the logits, relative to their spread, and that of the confidences."""

    def largest(reference, seen):
        found = []
        for text, path, logits, confidence in seen:
            expected, sureness = reference.expected(text, path)
            known = np.isfinite(expected := expected.numpy())
            assert (np.isfinite(logits) == known).all()
            error = relative_error(logits[known], expected[known])
            found.append((error, abs(confidence - sureness)))
        return np.max(found, 0)

    return largest


def assert_all_free(llm):
    assert_idle(llm.engine)
    assert all(pool.free == pool.total for pool in llm.runtime.pools().values())


def chains(target, folder, **options):
    llm = Loaded(target, draft=folder, draft_tokens=8, **options or {"precision": "bf16"})
    seen = watch_blocks(llm)
    llm.generate(random_tokens(72), SamplingParams(max_tokens=8, ignore_eos=True))
    return seen


@pytest.mark.parametrize(
    ("format", "options", "depth"),
    [
        ("z-lab", {}, BLOCK - 1),
        ("deepspec", {"taps": (0, 2, 3), "markov_rank": 0}, BLOCK),
        ("deepspec", DSPARK, BLOCK),
        ("dflash", {"outputs": 200, "layer": {"model_type": "llama"}}, BLOCK - 1),
        ("dflash", {"sample_from_anchor": True, "layer": {"attention_bias": True}}, BLOCK),
        ("dflash", {"layer": sliding(True, False)}, BLOCK - 1),
        ("dflash", {"layer": sliding(False, True), "sliding_window_non_causal": True}, BLOCK - 1),
        ("dspark", DSPARK | {"outputs": 200}, BLOCK),
        ("dflash2", DFLASH_2 | {"layer": sliding(True, False)}, BLOCK - 1),
        (
            "dspark",
            DSPARK | {"sample_from_anchor": False, "confidence_head_with_markov": False},
            BLOCK - 1,
        ),
    ],
)
def test_logits_and_confidences_agree_with_speculators(
    deep, tmp_path, unrounded, errors, format, options, depth
):
    drafter = BlockDrafter(format, **options)
    seen = chains(deep, drafter.write(tmp_path))
    assert {len(path) for _, path, *_ in seen} == set(range(depth))
    assert max(errors(BlockReference(deep, drafter), seen[: depth + 2])) < CLOSE


@pytest.mark.parametrize(
    ("format", "options", "changes"),
    [
        ("z-lab", {"layer": sliding(True, False)}, {}),
        ("z-lab", {"layer": sliding(True, False)}, {"is_causal": True}),
        ("z-lab", {"input_embedding_scale": 3, "output_multiplier": 0.5}, {}),
        ("z-lab 2", DFLASH_2 | {"layer": sliding(True, True)}, {"is_causal": False}),
        ("z-lab 2", DFLASH_2 | {"output_multiplier": 0.5, "final_logit_softcapping": 1.5}, {}),
    ],
)
def test_logits_agree_with_z_lab(deep, tmp_path, unrounded, errors, format, options, changes):
    folder = BlockDrafter(format, **options).write(tmp_path, **changes)
    # A selector leaves the best nine logits, whose spread is less than half of a whole row's.
    bound = CLOSE * (1 + ("selector_rank" in options))
    assert max(errors(ZLabReference(deep, folder), chains(deep, folder)[: BLOCK + 2])) < bound


def test_gemma_lends_its_embedding_with_its_scale(checkpoint_of, tmp_path, unrounded, errors):
    target = checkpoint_of("gemma4_text")
    folder = BlockDrafter("z-lab", taps=[1, 2]).write(tmp_path, final_logit_softcapping=2.0)
    assert max(errors(ZLabReference(target, folder), chains(target, folder)[:BLOCK])) < CLOSE


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("specforge", {"projector_type": "dspark", "attention_mode": "gqa"}),
        ("liquid", {"rope_is_neox_style": False}),
    ],
)
def test_dspark_agrees_with_specforge(deep, tmp_path, unrounded, errors, format, options):
    folder = BlockDrafter(format, **DSPARK, **options).write(tmp_path)
    seen = chains(deep, folder)
    assert {len(path) for _, path, *_ in seen} == set(range(BLOCK))
    assert max(errors(SpecForgeReference(deep, folder), seen[: BLOCK + 2])) < CLOSE


def test_gemmas_dspark_agrees_with_transformers_layers(deep, tmp_path, unrounded, errors):
    reference = GemmaDSpark(deep, tmp_path)
    assert max(errors(reference, chains(deep, tmp_path)[: BLOCK + 2])) < CLOSE


def test_convolutions_keep_to_their_own_block(deep, tmp_path, unrounded, errors):
    folder = BlockDrafter("z-lab 2", **DFLASH_2).write(tmp_path)
    llm = Loaded(deep, draft=folder, draft_tokens=2, precision="bf16")
    seen = watch_blocks(llm)
    llm.generate([random_tokens(20, seed) for seed in range(3)], GREEDY)
    assert max(errors(ZLabReference(deep, folder), seen[:12])) < CLOSE


def test_trees_batches_and_cached_prefixes_agree_too(deep, tmp_path, unrounded, errors):
    """It knows only the four tokens that the target may say, so branches are often right."""
    drafter = BlockDrafter("dspark", outputs=4, **DSPARK)
    ids = drafter.tensors["t2d"].nonzero().flatten().tolist()
    params = SamplingParams(max_tokens=24, temperature=2, seed=2, logit_bias=dict.fromkeys(ids, 90))
    llm = Loaded(deep, draft=drafter.write(tmp_path), precision="bf16")
    seen, kept, opening = watch_blocks(llm), watch_commits(llm.target), random_tokens(40)
    [backend] = llm.runtime.drafters.backends().values()
    for turn in range(2):
        read = watch_commits(backend)
        llm.generate([opening + random_tokens(3, 2 * turn + n) for n in (1, 2)], params)
    assert 0 < max(map(len, read)) < 10  # the opening was not read again
    assert any(map(has_side_branch, kept))
    assert max(len(path) for _, path, *_ in seen) >= 2
    found = errors(BlockReference(deep, drafter), seen[:: len(seen) // 20])
    assert max(found) < 2 * CLOSE  # the spread of four logits can be small
    assert_all_free(llm)


def test_a_pytorch_target_lends_its_states_and_tables(deep, tmp_path, unrounded, errors):
    drafter = BlockDrafter("dspark", **DSPARK)
    seen = chains(deep, drafter.write(tmp_path), backend="torch")
    assert max(errors(BlockReference(deep, drafter), seen[: BLOCK + 2])) < CLOSE


def test_a_gguf_target_lends_its_tables(deep, tmp_path, unrounded, errors):
    drafter = BlockDrafter("z-lab")
    seen = chains(write_gguf(deep, tmp_path / "deep.gguf"), drafter.write(tmp_path / "drafter"))
    assert max(errors(BlockReference(deep, drafter), seen[:BLOCK])) < CLOSE


def test_borrowed_tables_take_no_memory(deep, tmp_path):
    def planned(format):
        llm = Loaded(deep, draft=BlockDrafter(format).write(tmp_path / format), precision="q8")
        [drafter] = llm.runtime.drafters.loaders()
        assert drafter.weights.weight_bytes == drafter.backend.weights.data.nbytes
        return drafter.weights.weight_bytes

    assert planned("deepspec") - planned("z-lab") >= 2 * 258 * 64 // 2


@pytest.mark.parametrize("lengths", [st.just("auto"), st.integers(1, 7)], ids=["auto", "fixed"])
def test_the_output_is_that_of_plain_decoding(deep, tmp_path, lengths):
    folders = [
        BlockDrafter("z-lab", sliding(True, False)).write(tmp_path / "dflash"),
        BlockDrafter("dspark", outputs=200, **DSPARK).write(tmp_path / "dspark"),
        BlockDrafter("z-lab 2", **DFLASH_2).write(tmp_path / "dflash2"),
    ]
    plain, checked = LLM(deep, draft="none"), []

    @settings(max_examples=15)
    @given(
        any_params,
        st.integers(1, 250),
        lengths,
        st.sampled_from(folders),
        st.sampled_from(["coupled", "rejection"]),
        st.booleans(),
    )
    def compare(params, length, k, folder, verify, looks_up):
        prompts = [random_tokens(length, length), random_tokens(length // 2 + 1, length)]
        llm = Loaded(deep, draft=["lookup"] * looks_up + [folder], draft_tokens=k, verify=verify)
        expected = plain.generate(prompts, params)
        assert list(map(outcome, llm.generate(prompts, params))) == list(map(outcome, expected))
        assert_all_free(llm)
        checked.append(llm.engine.counts.drafted_by[folder.name])

    compare()
    assert sum(checked) > len(checked)


def tokens_a_pass(answer):
    return (answer.stats.completion_tokens - 1) / (answer.stats.target_passes - 1)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("format", ["z-lab", "deepspec", "dflash", "dspark"])
def test_every_guess_of_a_drafter_that_knows_is_accepted(cycling, tmp_path, format, temperature):
    """When sampling, only the target's noise tells it which of ten tokens comes."""
    options = DSPARK if "spark" in format else {}
    depth = BLOCK - (format in ("z-lab", "dflash"))
    params = SamplingParams(max_tokens=1 + 8 * (depth + 1), temperature=temperature, seed=1)
    expected = LLM(cycling, draft="none").generate(cycle(40), params)
    assert (max(expected.token_ids) >= PERIOD) == bool(temperature)
    for late, length, gain in ((0, 9, depth + 1), (0, 1, 2), (1, 9, 1)):
        folder = copying_drafter(format, cycling, late, **options).write(tmp_path / f"{late}")
        answer = Loaded(cycling, draft=folder, draft_tokens=length).generate(cycle(40), params)
        assert outcome(answer) == outcome(expected)
        assert tokens_a_pass(answer) == gain


def test_it_guesses_only_what_a_request_allows(cycling, tmp_path):
    llm = Loaded(cycling, draft=copying_drafter("z-lab", cycling).write(tmp_path), draft_tokens=4)
    params = SamplingParams(max_tokens=41, logit_bias=dict.fromkeys(range(PERIOD), -100))
    answer = llm.generate(cycle(40), params)
    assert answer.token_ids == [PERIOD + token for token in cycle(41, 40)]
    assert tokens_a_pass(answer) == BLOCK


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ({"max_position_embeddings": 64}, {}),
        (sliding(True, window=30), {}),
        ({}, {"memory": "500KB"}),
    ],
    ids=["short context", "window", "preemption"],
)
def test_it_goes_on_guessing_right_when_it_is_cramped(cycling, tmp_path, layer, options):
    folder = copying_drafter("dflash", cycling, layer=layer).write(tmp_path)
    llm = Loaded(cycling, draft=folder, draft_tokens=4, context=256, **options)
    answers = llm.generate([cycle(40, n) for n in range(14)], SamplingParams(max_tokens=120))
    for first, answer in enumerate(answers):
        assert answer.token_ids == cycle(120, 40 + first)
        assert answer.stats.accepted_tokens == answer.stats.drafted_tokens > 70
    assert bool(llm.engine.state().preemptions) == bool(options)
    assert_all_free(llm)


@pytest.mark.parametrize(("target", "own"), [(300, 258), (258, 300)])
@pytest.mark.parametrize("format", ["deepspec", "dspark"])
def test_the_padding_of_vocabularies_may_differ(tmp_path, format, target, own):
    model = make_checkpoint(tmp_path / "target", vocab_size=target)
    drafter = BlockDrafter(format, {"vocab_size": own}, taps=[1], **DSPARK)
    llm = Loaded(model, draft=drafter.write(tmp_path / "drafter"), draft_tokens=3)
    params = SamplingParams(max_tokens=30, temperature=1, seed=0, logit_bias={target - 3: 5})
    answer = llm.generate([1, 2, 3], params)
    assert outcome(answer) == outcome(LLM(model, draft="none").generate([1, 2, 3], params))
    assert target - 3 in answer.token_ids
    assert answer.stats.drafted_tokens > 2 * answer.stats.target_passes


def timed(target, folder, cost, share=0.25, **options):
    """A block's pass has the shape of the target's costs, at a `share` of them. So has a pass over
    context, at a fifteenth of that, as with the published sizes.
    """
    llm = Loaded(target, cost, draft=folder, **options)
    for backend in llm.runtime.drafters.backends().values():
        forward, backend.context_share, llm.blocks = type(backend).forward, 1 / 15, []

        def charged(segments, states=(), backend=backend, forward=forward):
            llm.blocks += [] if states else segments
            CLOCK.now += share * cost(sum(one.rows for one in segments)) / (15 if states else 1)
            return forward(backend, segments, states)

        backend.forward = charged
        llm.runtime._speculators._seconds.pop(backend)
    llm.set_length(llm.runtime.config.draft_tokens)
    return llm


def seconds(llm, prompts, tokens, **params):
    started = CLOCK()
    llm.generate(prompts, SamplingParams(max_tokens=tokens, **params or {"logit_bias": ONE_OF_TEN}))
    return CLOCK() - started


@pytest.mark.parametrize("cost", [flat_to_eight, flat_to_three])
@pytest.mark.parametrize("format", ["z-lab", "dspark"])
def test_the_controller_nearly_matches_the_best_length(cycling, tmp_path, cost, format):
    options = DSPARK if format == "dspark" else {}
    folder = copying_drafter(format, cycling, block_size=8, **options).write(tmp_path)
    plain, *fixed, auto = (
        seconds(timed(cycling, folder, cost, draft_tokens=k), [cycle(60)], 200)
        for k in (0, 2, 4, 8, "auto")
    )
    assert auto < 1.05 * min(fixed) < plain / 1.5


@pytest.mark.parametrize("cost", [flat_to_eight, flat_to_three])
@pytest.mark.parametrize(
    ("batch", "prompt", "tokens"), [(1, 60, 128), (4, 60, 128), (1, 1500, 5)], ids=str
)
@pytest.mark.parametrize(("late", "share"), [(1, 0.2), (0, 8)], ids=["wrong", "dear"])
def test_a_useless_one_is_paused(cycling, tmp_path, cost, batch, prompt, tokens, late, share):
    folder = copying_drafter("z-lab", cycling, late, block_size=16).write(tmp_path)
    prompts = [cycle(prompt, first) for first in range(batch)]
    plain = seconds(timed(cycling, "none", cost), prompts, tokens)
    llm = timed(cycling, folder, cost, share)
    assert plain / seconds(llm, prompts, tokens) > 0.97


def test_one_that_was_wrong_at_first_is_used_when_it_guesses_right(cycling, tmp_path):
    """It is wrong for as long as the last period of the text is not the cycle's."""
    llm = timed(cycling, copying_drafter("z-lab", cycling).write(tmp_path), flat_to_eight)
    answer = llm.generate([7] * 40, SamplingParams(max_tokens=400))
    assert tokens_a_pass(answer) > 2


def test_it_leaves_to_lookup_what_lookup_knows(cycling, tmp_path):
    folder, blocks = copying_drafter("z-lab", cycling).write(tmp_path), []
    for drafters in ([folder], ["lookup", folder]):
        llm = timed(cycling, drafters, flat_to_eight)
        seconds(llm, [cycle(100)], 300)
        blocks.append(len(llm.blocks))
    assert blocks[1] < blocks[0] / 10


def test_it_joins_a_running_engine_and_leaves_it(cycling, tmp_path):
    folder = copying_drafter("z-lab", cycling).write(tmp_path)
    llm = LLM(cycling, draft="none", draft_tokens=4)
    runtime, engine = llm._runtime, llm._driver.engine
    chunks = llm.stream(cycle(40), SamplingParams(max_tokens=200))
    next(chunks)
    runtime.swap(runtime.load_drafters(parse_drafters([folder])), engine)
    answer = list(chunks)[-1].completion
    assert answer.token_ids == cycle(200, 40)
    assert answer.stats.accepted_tokens > 120
    runtime.swap(runtime.load_drafters(()), engine)
    assert runtime.target.kv.hidden.taps == ()


def test_check_judges_it_and_names_a_misfit(cycling, tmp_path, capsys):
    drafters = [copying_drafter("z-lab", cycling, late) for late in (0, 1, 0)]
    del drafters[2].tensors["fc.weight"]
    flags = [f"--draft={one.write(tmp_path / f'{n}')}" for n, one in enumerate(drafters)]
    (tmp_path / "prompts.txt").write_text("One\n")
    flags += [f"--prompts={tmp_path}/prompts.txt", "--max-tokens=100", "--json"]
    assert run(["check", "-m", str(cycling), *flags]) == 1
    results = json.loads(capsys.readouterr().out)
    found = {one["draft"]: one["acceptance"] for one in results["drafters"]}
    assert found["1"] < 0.2 < 0.7 < found["0"]
    assert "fc.weight is missing" in str(results["incompatible"])


def without(name):
    return lambda tensors: tensors.pop(name)


def holding(name, value, *shape):
    return lambda tensors: tensors.update({name: torch.full(shape, value)})


@pytest.mark.parametrize(
    ("format", "options", "changes", "reason"),
    [
        ("z-lab", {"layer": {"hidden_size": 32}}, {}, "states of 32 values, not 64"),
        ("z-lab", {"layer": {"vocab_size": 2000}}, {}, "knows 2000 tokens, not 258"),
        ("z-lab", {"layer": {"vocab_size": 256}}, {}, "knows 256 tokens, not 258"),
        ("z-lab", {"layer": {"vocab_size": 300}, "mask_token_id": 299}, {}, "the target lacks"),
        ("z-lab", {"taps": (1, 4)}, {}, "output of layer 3"),
        ("z-lab", {}, {"num_target_layers": 36}, "made for 36 layers, not 4"),
        ("z-lab", {"mask_token_id": None}, {}, "mask_token_id must be"),
        ("z-lab", {"block_size": 1}, {}, "block_size must be"),
        ("z-lab", {"block_size": 10**6}, {}, "block_size must be"),
        ("z-lab", {}, {"dflash_config": 3}, "an object"),
        ("z-lab", {}, {"architectures": ["DFlash3DraftModel"]}, "'DFlash3DraftModel' is not"),
        ("z-lab 2", {}, {}, "attention_conv.base_kernel.weight is missing"),
        ("z-lab 2", DFLASH_2 | {"conv_group_size": 7}, {}, "conv_group_size must be"),
        ("z-lab 2", DFLASH_2 | {"selector_top_k": 999}, {}, "selector_top_k must be"),
        ("specforge", DSPARK | {"attention_mode": "mla"}, {}, "attention_mode 'mla' is not"),
        ("specforge", DSPARK | {"projector_type": "domino"}, {}, "'domino' is not"),
        ("z-lab", {"conv_kernel_size": 2}, {}, "'conv_kernel_size' is not"),
        ("z-lab", {"output_multiplier": -1}, {}, "output_multiplier must be"),
        ("z-lab", {"layer": sliding(True, True, window=3)}, {}, "shorter than the block"),
        ("z-lab", {"layer": sliding(True, True, window=None)}, {}, "sliding_window must be"),
        (
            "deepspec",
            {},
            {"architectures": ["Gemma4DSparkModel"]},
            "per_layer_input",
        ),
        ("deepspec", {}, {"target_layer_ids": []}, "target_layer_ids must be"),
        ("deepspec", {"layer": sliding(True, True)}, {}, "sliding_attention in"),
        ("deepspec", {}, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ("deepspec", DSPARK | {"markov_head_type": "rnn"}, {}, "markov_head_type 'rnn'"),
        ("deepspec", DSPARK, {"markov_rank": 8}, "markov_w1.weight has the shape"),
        ("deepspec", DSPARK, without("confidence_head.proj.bias"), "proj.bias is missing"),
        ("dflash", {}, {"speculators_model_type": "xpress"}, "speculator 'xpress'"),
        ("dflash", {"layer": {"hidden_act": "gelu"}}, {}, "hidden_act 'gelu'"),
        ("dflash", {}, {"aux_hidden_state_layer_ids": [1]}, "fc.weight has the shape"),
        ("dflash", {}, holding("layers.0.self_attn.sinks", 1.0, 4), "tensor 'layers.0.self_attn.s"),
        ("dflash", {}, holding("norm.weight", torch.nan, 64), "NaN"),
        ("dflash", {"outputs": 200}, without("d2t"), "d2t is missing"),
        ("dflash", {"outputs": 200}, without("lm_head.weight"), "lm_head.weight is missing"),
        ("dflash", {"outputs": 200}, holding("d2t", 100, 200), "outside the vocabulary"),
    ],
)
def test_one_that_cannot_fit_is_refused(deep, tmp_path, format, options, changes, reason):
    drafter = BlockDrafter(format, **options)
    if callable(changes):
        changes(drafter.tensors)
    with pytest.raises(ForerunError, match=reason):
        LLM(deep, draft=drafter.write(tmp_path, **{} if callable(changes) else changes))


def test_pickles_are_refused_but_the_config_is_judged_first(deep, tiny, tmp_path):
    (BlockDrafter("z-lab").write(tmp_path) / "model.safetensors").rename(tmp_path / "model.bin")
    with pytest.raises(ForerunError, match="pickled weights are never loaded"):
        LLM(deep, draft=tmp_path)
    with pytest.raises(ForerunError, match="does not fit"):
        LLM(tiny, draft=tmp_path)


@pytest.mark.parametrize("format", ["z-lab", "deepspec", "dflash"])
def test_it_is_no_target(tmp_path, format):
    with pytest.raises(ForerunError, match="is a block drafter, which can only draft"):
        LLM(BlockDrafter(format).write(tmp_path))
