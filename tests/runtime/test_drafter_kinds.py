"""From `--draft` values to proposers."""

import itertools
import json
import re
import runpy
from pathlib import Path

from checkpoints import make_checkpoint
from forerun import LLM, SamplingParams
from forerun.cli.app import run
from forerun.config import DrafterKind, parse_drafters
from forerun.runtime.drafters import drafter_set
from loaded import Loaded

PARAMS = SamplingParams(max_tokens=20, ignore_eos=True)


def proposers(loaded):
    return [proposer.name for proposer in loaded.engine.speculator.proposers]


def test_the_sibling_runs_once_if_it_is_also_named(tmp_path, tiny, monkeypatch):
    small = str(make_checkpoint(tmp_path, num_hidden_layers=1))
    monkeypatch.setattr(drafter_set, "sibling_of", lambda model: small)
    loaded = Loaded(tiny, draft=["auto", small])
    assert proposers(loaded) == ["grammar", "lookup", "shared-lookup", tmp_path.name]
    assert list(loaded.runtime.pools()) == [tmp_path.name, "target"]
    assert loaded.generate("Hi", PARAMS).text == LLM(tiny).generate("Hi", PARAMS).text


def test_a_sibling_whose_weights_fail_is_left_out(tmp_path, tiny, monkeypatch, caplog):
    (make_checkpoint(tmp_path) / "model.safetensors").write_bytes(b"torn")
    monkeypatch.setattr(drafter_set, "sibling_of", lambda model: str(tmp_path))
    assert proposers(Loaded(tiny)) == ["grammar", "lookup", "shared-lookup", "recycling"]
    assert "without a draft model" in caplog.text


def test_a_path_is_never_a_keyword():
    kinds = [spec.kind for spec in parse_drafters(["self", Path("self"), "self", Path("none")])]
    assert kinds == [DrafterKind.SELF, DrafterKind.CHECKPOINT, DrafterKind.CHECKPOINT]


def test_the_documented_kind_of_drafter_works_everywhere(tiny, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    [example] = [one for one in re.findall(r"```python\n(.*?)```", page, re.S) if "Loader" in one]
    (tmp_path / "example.py").write_text(example)
    kind = runpy.run_path(str(tmp_path / "example.py"))["BigramLoader"]
    monkeypatch.setattr(drafter_set, "KINDS", [kind, *drafter_set.KINDS])

    plain = LLM(tiny, draft="none").generate("Hi", PARAMS).token_ids
    (tmp_path / "config.json").write_text(json.dumps({"bigrams": list(itertools.pairwise(plain))}))
    answer = Loaded(tiny, draft=tmp_path).generate("Hi", PARAMS)
    assert answer.token_ids == plain
    assert answer.stats.accepted_tokens >= 5
    (tmp_path / "prompts.txt").write_text("Hi")
    flags = [f"--draft={tmp_path}", f"--prompts={tmp_path}/prompts.txt", "--max-tokens=9"]
    assert run(["check", "-m", str(tiny), *flags]) == 0
    assert tmp_path.name in capsys.readouterr().out
