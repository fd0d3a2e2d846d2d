"""The manual's way to convert a head that was published as a pickle."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forerun import LLM, ForerunError, SamplingParams
from heads import as_specforge, make_head

MANUAL = Path(__file__).parents[2] / "docs" / "drafters.md"


def test_a_pickled_head_is_refused_and_its_conversion_drafts_as_the_original(tiny, tmp_path):
    def guesses():
        llm = LLM(tiny, draft=head, draft_tokens=3)
        return [chunk.refused for chunk in llm.stream("Hello", SamplingParams(max_tokens=8))]

    as_specforge(make_head(tmp_path / "ours", taps=(1, 1, 1)), head := tmp_path / "head")
    expected = guesses()
    torch.save(load_file(head / "model.safetensors"), head / "pytorch_model.bin")
    (head / "model.safetensors").unlink()
    with pytest.raises(ForerunError, match="convert"):
        guesses()
    [script] = re.findall(r"```python\n(import torch.*?)```", MANUAL.read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (guesses(), any(expected)) == (expected, True)
