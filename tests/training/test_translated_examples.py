"""The target's labels in another tokenizer's tokens."""

import pytest
import torch

from dialects import ACCENTS, CODE, UNSEEN
from forerun.runtime.model import Model
from forerun.training.dataset import Example
from forerun.training.translated_examples import translated

CHAT = [{"role": "user", "content": "Say it."}]


@pytest.mark.parametrize("text", [CODE, ACCENTS, UNSEEN])
@pytest.mark.parametrize("pair", [("bytes", "pieces"), ("pieces", "bytes")])
def test_each_token_gets_the_labels_of_its_place(speakers, pair, text):
    target, student = (Model.open(speakers[kind]) for kind in pair)
    prompt, codec = target.encoder.encode(CHAT), target.dialect.codec
    answer = [*codec.encode(text.encode()), target.dialect.end_token]
    [rival], [own_rival] = (one.dialect.codec.encode(b"~") for one in (target, student))
    example = Example(
        tokens=torch.tensor(prompt + answer),
        prompt_length=torch.tensor(len(prompt)),
        positions=torch.arange(len(answer)) + len(prompt) - 1,
        choices=torch.tensor([[token, rival] for token in answer]),
        chances=torch.tensor([[0.75, 0.25]] * len(answer)),
        taps=None,
        finals=None,
    )
    ours = translated(example, student.transcoder_for(target))
    said = ours.tokens[ours.positions + 1].tolist()
    assert ours.prompt == student.encoder.encode(CHAT)
    assert said == [*student.dialect.codec.encode(text.encode()), student.dialect.end_token]
    assert ours.choices[:, 0].tolist() == said

    def starts(codec, tokens):
        return [len(codec.decode(tokens[:count])) for count in range(len(tokens))]

    shared = [at in starts(codec, answer) for at in starts(student.dialect.codec, said)]
    assert ours.chances.tolist() == [[0.75, 0.25] if both else [1, 0] for both in shared]
    assert set(ours.choices[shared, 1].tolist()) == {own_rival}
