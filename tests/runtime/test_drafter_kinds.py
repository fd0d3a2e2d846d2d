"""From `--draft` values to proposers."""

import itertools
import json
import re
import runpy
from pathlib import Path

from forerun import LLM, SamplingParams
from forerun.cli.app import run
from forerun.config import DrafterKind, parse_drafters
from forerun.runtime.drafters import drafter_set
from loaded import Loaded

PARAMS = SamplingParams(max_tokens=20, ignore_eos=True)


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
