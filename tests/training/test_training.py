"""`forerun train` on tiny models."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from checkpoints import edit_json, make_checkpoint, random_tokens
from dialects import byte_level, make_speaker
from forerun import LLM, SamplingParams, Stats
from forerun.backends.pytorch.head_network import DraftHeadNetwork
from forerun.bench.replay import Recording, agreement
from forerun.cli.app import run
from forerun.config import parse_config, parse_drafters
from forerun.models.eagle3 import read_draft_head_spec
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.runtime import load_runtime
from forerun.runtime.trained_drafters import Trained, enlist
from forerun.training import distillation
from forerun.training import head_learner as head_module
from forerun.training import run as training_run
from forerun.training.data_generation import DataGenerator
from forerun.training.dataset import Example, Splits
from forerun.training.distillation import Student
from forerun.training.head_initialisation import initial_weights
from forerun.training.head_learner import HeadLearner
from forerun.training.questions import user_questions
from forerun.training.unrolling import PackedRows, unrolled
from forerun.training.verdict import Verdict
from forerun.training.workspace import Workspace
from forerun.weights.packed.layout import PRECISIONS, DraftHeadLayout
from heads import LAYER, SLIDING, TAPS, watch
from loaded import Loaded
from outcomes import outcome
from references import Reference
from waiting import until

LONG = SamplingParams(max_tokens=150, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its chances are as uneven as a real model's."""
    folder = tmp_path_factory.mktemp("target")
    return make_checkpoint(folder, edit=lambda model: model.lm_head.weight.mul_(4))


@pytest.fixture(autouse=True)
def rounds_for_seconds(monkeypatch):
    """The clock goes by work done, so a busy machine trains just as far."""
    ticks = SimpleNamespace(count=0)

    def seconds(workspace):
        ticks.count += 1
        return workspace._earlier_seconds + ticks.count * 0.05

    monkeypatch.setattr(Workspace, "seconds", property(seconds))
    monkeypatch.setattr(training_run, "_tokens_per_second", lambda _: 50_000)
    threads = torch.get_num_threads()
    yield ticks
    torch.set_num_threads(threads)


@pytest.fixture
def train(target, tmp_path, capsys, rounds_for_seconds, monkeypatch):
    monkeypatch.setenv(
        "FORERUN_CACHE", str(tmp_path / "cache")
    )  # or later tests' auto would find it

    def call(*flags, minutes=0.5, model=target):
        rounds_for_seconds.count = 0
        common = ["-m", model, "--output", tmp_path / "out", "--minutes", minutes, "--threads", 1]
        return run(["train", *map(str, [*common, *flags])]), *capsys.readouterr()

    return call


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("".join(f"Question {number**3}?\n" for number in range(80)))
    return path


def acceptances(log):
    return [float(found) for found in re.findall(r"held-out acceptance (?:is )?([\d.]+)%", log)]


def with_weak_attention(model):
    """The next token then follows mostly from the last, in a way that is not linear.

    So the head's first weights, from least squares, miss much that training can find.
    """
    model.lm_head.weight.mul_(4)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.25)


def test_a_head_learns_and_drafts_exactly(train, tmp_path, monkeypatch):
    target = make_checkpoint(tmp_path / "target", edit=with_weak_attention)
    held_out, finish = [], Workspace.finish
    monkeypatch.setattr(
        Workspace, "finish", lambda w: (held_out.extend(Splits(w).held_out), finish(w))
    )
    status, out, log = train(minutes=3, model=target)
    assert status == 0, log
    first, *_, last = acceptances(log)
    assert last > first + 5
    assert log.index("of disk") < log.index("made")
    assert "held-out prompts" in out

    head = tmp_path / "out"
    assert {path.name for path in head.iterdir()} == {
        "config.json",
        "forerun.json",
        "frequent_tokens.json",
        "model.safetensors",
    }
    record = json.loads((head / "forerun.json").read_text())
    assert (record["format_version"], round(100 * record["acceptance"], 1)) == (
        1,
        max(acceptances(log)),
    )
    prompts = [f"Unseen {number}" for number in range(6)]
    llm = Loaded(target, draft=head, draft_tokens=1)
    answers, plain = llm.generate(prompts, LONG), LLM(target, draft="none").generate(prompts, LONG)
    assert list(map(outcome, answers)) == list(map(outcome, plain))

    # What the engine makes of the saved head is what training measured, if it is not rounded to q4.
    monkeypatch.setattr("forerun.runtime.drafters.eagle3_head._HEAD_PRECISION", PRECISIONS["bf16"])
    llm, hits = Loaded(target, draft=head, draft_tokens=1), []
    for one in held_out:
        params = SamplingParams(max_tokens=len(one.tokens) - len(one.prompt))
        recording = Recording(
            PromptEntry(one.prompt, "", ""), params, llm.generate(one.prompt, params)
        )
        hits += agreement(llm.runtime, *llm.runtime.drafters.specs, recording).hits
    assert sum(hits) / len(hits) == pytest.approx(record["acceptance"], abs=0.02)

    llm = Loaded(target, draft=head, draft_tokens=3, backend="torch")
    seen, reference = watch(llm), Reference(target, head)
    llm.generate(random_tokens(20), SamplingParams(max_tokens=6, ignore_eos=True))
    assert max(reference.error(*one) for one in seen) < 1e-3
    assert "holds a finished drafter" in train()[2]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_cut_vocabulary_loads_in_speculators(train, prompts, tmp_path, monkeypatch, family):
    from speculators import SpeculatorModel

    monkeypatch.setattr(head_module, "_MAX_DRAFT_VOCABULARY", 100)
    model = make_checkpoint(tmp_path / "model", family)
    assert train("--prompts", prompts, "--context", 80, model=model, minutes=0.2)[0] == 0
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert (stored["t2d"].nonzero().flatten() == stored["d2t"] + torch.arange(100)).all()
    if family == "llama":  # speculators knows only such targets
        loaded = SpeculatorModel.from_pretrained(tmp_path / "out").state_dict()
        assert all((loaded[name] == tensor).all() for name, tensor in stored.items())
    assert (
        LLM(model, draft=tmp_path / "out", draft_tokens=2).generate("Hi", LONG).stats.drafted_tokens
    )


def test_distilling_makes_an_ordinary_checkpoint_that_agrees_more(target, train, prompts, tmp_path):
    small = make_checkpoint(tmp_path / "small", noise=0.03, tie_word_embeddings=False)
    status, out, log = train("--kind=distill", "--draft", small, "--prompts", prompts, minutes=2)
    assert status == 0, log
    assert acceptances(log)[-1] > acceptances(log)[0] + 2
    assert "lookup + small" in out
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    answer = LLM(target, draft=tmp_path / "out", draft_tokens=3).generate("Hi", LONG)
    assert outcome(answer) == outcome(LLM(target, draft="none").generate("Hi", LONG))
    assert answer.stats.accepted_tokens

    # It drafts with the very weights that training rounded, as earlier releases did.
    [drafter] = load_runtime(parse_config(target, draft=tmp_path / "out")).drafters.loaders(
        parse_drafters(tmp_path / "out")
    )
    stored = load_file(tmp_path / "out" / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    packed = torch.from_numpy(drafter.backend.weights.matrix("1.up").unpack())
    torch.testing.assert_close(packed, stored.float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("whose", ["own", "another's", "raw"])
def test_a_student_learns_from_the_targets_own_answers(
    target, tiny, train, prompts, tmp_path, monkeypatch, whose
):
    small = make_checkpoint(tmp_path / "small", noise=0.03, tie_word_embeddings=False)
    answers, author = tmp_path / "answers.jsonl", tiny if whose == "another's" else target
    flags = ["-m", author, "--input", prompts, "--output", answers, "--temperature=0"]
    flags += [
        "--raw" if whose == "raw" else "--system=Be brief",
        "--max-tokens=150",
        "--logit-bias=257=-99",
    ]
    assert run(["generate", *map(str, flags)]) == 0
    monkeypatch.setattr(training_run, "_tokens_per_second", lambda _: 300)
    flags = "--kind=distill", "--draft", small, "--prompts", answers
    status, _, log = train(*flags, minutes=2 if whose == "own" else 0.05)
    assert status == 0, log
    if whose == "own":
        assert "learning from 75 of 75 answers" in log  # the other five are held out
        assert acceptances(log)[-1] > acceptances(log)[0] + 2
    else:
        assert "80 answers count only as prompts" in log


def test_a_student_with_another_tokenizer_learns(speakers, train, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "_LEARNING_RATE", 1.2e-3)  # it starts from random weights

    def says_dog(model):  # whatever it reads
        model.model.embed_tokens.weight[:, 0] = 30
        model.lm_head.weight[byte_level()[0].token_to_id("Ġdog"), 0] = 5

    target = make_speaker(tmp_path / "target", "bytes", edit=says_dog)
    flags = ("--kind=distill", "--draft", speakers["pieces"], "--prompts", prompts)
    status, _, log = train(*flags, minutes=1, model=target)
    assert status == 0, log
    assert acceptances(log)[-1] > acceptances(log)[0] + 20
    answer = LLM(target, draft=tmp_path / "out", draft_tokens=3).generate("Hi", LONG)
    assert outcome(answer) == outcome(LLM(target, draft="none").generate("Hi", LONG))


@pytest.mark.parametrize("wins", [True, False])
def test_auto_takes_a_drafter_that_has_won_its_race(target, train, cache, monkeypatch, wins):
    plain, before, after = (
        Stats(prompt_tokens=1, completion_tokens=9, target_passes=4, decode_seconds=s)
        for s in (9, 6, 5 if wins else 6)
    )
    monkeypatch.setattr(training_run, "compare", lambda *_: Verdict("x", 1, plain, before, after))
    enlist(Trained(str((cache.parent / "out").resolve()), 9, "", 9))  # of an earlier run
    status, out, _ = train(minutes=0.05)
    assert (status, "--draft auto" in out) == (0, wins)
    assert list(Loaded(target).runtime.drafters.backends()) == ["out"] * wins


def example(tokens, first):
    count = len(tokens) - 1 - first
    parts = torch.zeros((count, 1)), torch.ones((count, 1)), torch.randn(len(tokens) - 1, 192), None
    return Example(torch.tensor(tokens), first + 1, torch.arange(first, len(tokens) - 1), *parts)


def test_examples_in_one_row_do_not_see_each_other(tiny):
    from forerun.runtime.model import Model

    student = Student(Model.open(tiny), Model.open(tiny))
    student.start(None, torch.device("cpu"))
    texts = [random_tokens(9) + random_tokens(5 + seed, seed) for seed in (1, 2, 3)]
    batch = [example(text, first) for text, first in zip(texts, (4, 10, 8), strict=True)]
    alone = [student.network(one.tokens[None]).logits[0, one.positions] for one in batch]
    torch.testing.assert_close(student._logits(batch), torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_unrolling_is_what_drafting_does():
    """A chain's last step equals a first step, on a text whose last states are the head's own."""
    layer = LAYER | SLIDING | {"num_key_value_heads": 4}
    config = {"transformer_layer_config": layer, TAPS: [0, 1, 1]}
    spec, cpu = read_draft_head_spec(config, 2), torch.device("cpu")
    torch.manual_seed(0)
    shapes = DraftHeadLayout(spec, PRECISIONS["bf16"]).tensors
    network = DraftHeadNetwork(
        spec, {r: 0.3 * torch.randn(t.shape) for r, t in shapes.items()}, 256
    )
    batch = [example(random_tokens(12, seed), 6) for seed in (1, 2)]
    rows, finish, following = PackedRows(batch, [99, 99], cpu), network.finish, []
    network.finish = lambda *given: (following.append(finish(*given)), following[-1])[1]
    steps = list(unrolled(network, rows, network.fuse(rows.taps), (1, 1)))
    assert [labels.tolist() for _, labels in steps][2] == [2, 3, 4, 7, 8, 9]

    alone = PackedRows(batch[1:], [99], cpu)
    states = network.fuse(alone.taps)
    states[6], states[7] = following[0][1][5], following[1][1][4]
    [(finals, _)] = unrolled(network, alone, states, ())
    torch.testing.assert_close(finals[2], steps[2][0][3])


def test_a_new_head_copies_from_its_text_before_any_training():
    """The finals are noise, so all that it gets right is due to how it was wired."""
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 64}
    layer = LAYER | SLIDING | sizes | {"rope_theta": 1e13}
    spec = read_draft_head_spec({"transformer_layer_config": layer, TAPS: [0]}, 2)
    torch.manual_seed(0)
    table = torch.randn(258, 384)

    def tapped(tokens):
        finals = torch.randn(len(tokens) - 1, 384)
        return example(tokens, 0)._replace(taps=table[tokens[:-1]], finals=finals)

    class Dataset(list):
        labels = (999,) * 5

    dataset = Dataset(tapped(random_tokens(1000, seed)) for seed in range(5))
    weights, bases, _ = initial_weights(spec, dataset, table, table, torch.ones(258))
    network, run = DraftHeadNetwork(spec, weights, 256), torch.randperm(256)[:40].tolist()
    rows = PackedRows([tapped(run + run)], [90], torch.device("cpu"))
    [(finals, _)] = unrolled(network, rows, network.fuse(rows.taps @ bases.taps), ())
    guesses = (finals @ bases.outputs.T).argmax(1)
    assert (guesses[39:] == torch.tensor(run[1:])).float().mean() > 0.8


def test_long_prompts_are_taken_on_a_few_at_a_time(roomy, tmp_path):
    runtime = Loaded(roomy, draft="none").runtime
    entries = [PromptEntry(f"{number} " + "x" * 1500, "", "") for number in range(40)]
    generator = DataGenerator(
        runtime, user_questions(runtime, entries), Splits(Workspace(tmp_path, {}, 0)), ()
    )
    generator.step()
    assert 15_000 < generator.tokens_in_flight < 18_000


def test_it_says_so_when_the_result_is_not_better(train, monkeypatch):
    from forerun.training.verdict import Verdict

    cases = (1.5, 1.4, 2, False), (0.8, 0.9, 2, False), (1.2, 1.4, 2, True), (1.2, 1.4, 1, False)
    for before, after, made, better in cases:
        plain, *sides = (
            SimpleNamespace(decode_seconds=1 / x, tokens_per_pass=made) for x in (1, before, after)
        )
        assert Verdict("", 1, plain, *sides).better == better
    monkeypatch.setattr(Verdict, "better", False)
    assert "not better than what you had" in train(minutes=0.1)[1]


# Trains with a clock that stands still, so it makes data until it is killed.
ENDLESS = """
import sys
from forerun.cli.app import run
from forerun.training.workspace import Workspace
Workspace.seconds = 12.0
run(["train", *sys.argv[1:]])
"""


def test_a_killed_run_resumes(target, tiny_sibling, train, prompts, tmp_path):
    work = tmp_path / "out" / "unfinished"
    flags = ["-m", target, "--output", tmp_path / "out", "--minutes=60", "--threads=1"]
    with subprocess.Popen([sys.executable, "-c", ENDLESS, *flags]) as first:
        try:
            until(lambda: first.poll() or len(list(work.glob("training-*.safetensors"))) > 40, 180)
            assert "another run is training" in train()[2]
        finally:
            first.kill()
    made = sum(int(path.stem.split("-")[-1]) for path in work.glob("*.safetensors"))
    assert "unfinished run with another --prompts" in train("--prompts", prompts)[2]
    other = shutil.copytree(tiny_sibling, tmp_path / "other" / target.name)
    assert "unfinished run with another --model" in train(model=other)[2]
    shutil.copytree(target, other, dirs_exist_ok=True)
    edit_json(other / "config.json", rms_norm_eps=0.1)
    assert "unfinished run with another model, config" in train(model=other)[2]

    status, _, log = train(minutes=0.9, model=shutil.copytree(target, tmp_path / "moved"))
    assert status == 0, log
    assert "resuming after 0.2 min" in log
    assert int(re.search(r"made (\d+)", log)[1]) >= made
    assert not work.exists()


@pytest.mark.parametrize("factor", [float("nan"), 1000])
def test_a_diverging_loss_keeps_the_last_good_checkpoint(
    target, train, tmp_path, monkeypatch, factor
):
    loss, state = HeadLearner.loss, tmp_path / "out" / "unfinished" / "state.safetensors"
    with monkeypatch.context() as patches:
        patches.setattr(
            HeadLearner, "loss", lambda *call: loss(*call) * (factor if state.exists() else 1)
        )
        status, _, log = train()
    assert (status, "diverged" in log, "half the learning rate" in log) == (1, True, True)
    assert (
        LLM(target, draft=tmp_path / "out", draft_tokens=1)
        .generate("Hi", LONG)
        .stats.accepted_tokens
    )
    assert json.loads((state.parent / "run.json").read_text())["caution"] == 0.5

    status, out, resumed = train()
    assert status == 0
    assert "made" not in resumed
    assert "before training" not in resumed
    assert f"from {acceptances(log)[0]}%" in out


def test_a_disk_that_fills_keeps_the_last_good_checkpoint(target, train, tmp_path, monkeypatch):
    loss, state = HeadLearner.loss, tmp_path / "out" / "unfinished" / "state.safetensors"
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def filling(*call):
        if state.exists():
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        return loss(*call)

    monkeypatch.setattr(HeadLearner, "loss", filling)
    try:
        status, _, log = train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "free some disk" in log) == (1, True)
    assert not list((tmp_path / "out").rglob("*.part"))
    assert LLM(target, draft=tmp_path / "out").generate("Hi", LONG).text
    monkeypatch.setattr(HeadLearner, "loss", loss)
    assert train()[0] == 0


def test_data_is_cut_to_the_free_disk(train, tmp_path, monkeypatch):
    monkeypatch.setattr(training_run, "_MIN_DATA_BYTES", 1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4 << 20))
    held, finish = [], Workspace.finish
    monkeypatch.setattr(Workspace, "finish", lambda w: (held.append(Splits(w).bytes), finish(w)))
    status, _, log = train(minutes=2)
    assert (status, "could learn from more data" in log) == (0, True), log
    assert 0 < held[0] < 4 << 20  # a roomy disk gets more


def test_too_little_disk_is_said_before_any_work(train, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    status, _, log = train()
    assert (status, "has 1.0 MB free" in log, "made" in log) == (1, True, False)
    monkeypatch.undo()
    assert not Workspace(tmp_path / "out", {"--kind": "another"}, 0).resumed


@pytest.mark.parametrize(
    ("content", "flags", "reason"),
    [
        ("", [], "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": ', [], "line 2"),
        ("same\nsame\n", [], "two or more different prompts"),
        ("a" * 300 + "\n" + "b" * 300, [], "two or more different prompts of at most 253"),
        ("a\nb", ["--kind=distill"], "--draft MODEL"),
        ("a\nb", ["--kind=tail"], "--kind"),
        ("a\nb", ["--minutes=nan"], "--minutes"),
        ("a\nb", ["--draft=/nowhere"], "neither a folder"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(train, tmp_path, content, flags, reason):
    (tmp_path / "given.txt").write_text(content)
    status, _, log = train("--prompts", tmp_path / "given.txt", *flags)
    assert status
    assert reason in log.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_a_folder_that_holds_something_else_is_left_alone(train, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "thesis.part").write_text("mine")
    status, _, log = train()
    assert (status, "holds thesis.part" in log) == (2, True)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]
