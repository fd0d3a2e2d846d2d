"""Training data on disk: the target's answers, labels and hidden states, a file per answer."""

import random
from typing import NamedTuple

import torch

from forerun.training.workspace import Workspace


class Example(NamedTuple):
    """One answer with its labels. The names of these fields are stored.

    A label at position p is about token p + 1. Without taps there are no hidden states.
    """

    tokens: torch.Tensor  # [N]
    prompt_length: torch.Tensor
    positions: torch.Tensor  # [M], ascending: the positions that have labels
    choices: torch.Tensor  # [M, K]: the target's likeliest tokens, best first
    chances: torch.Tensor  # [M, K]: their probabilities
    taps: torch.Tensor  # [N - 1, taps * hidden]: the inputs of the tapped layers
    finals: torch.Tensor  # [M, hidden]: the final hidden states, which the LM head reads

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: int(self.prompt_length)].tolist()

    @property
    def draftable(self) -> torch.Tensor:
        """A mask of the labels that a drafter would guess: from an answer's second token on."""
        return self.positions >= self.prompt_length


class Dataset:
    """Examples on disk, read on demand so that memory does not grow with the data."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name
        self._paths = sorted(workspace.work.glob(f"{name}-*.safetensors"))
        # Each name ends in the example's number, and how many labels it has.
        suffixes = [path.stem.split("-")[-2:] for path in self._paths]
        self.numbers = [int(number) for number, _ in suffixes]
        self.labels = [int(labels) for _, labels in suffixes]
        self.bytes = sum(path.stat().st_size for path in self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Example:
        return Example(**self._workspace.read_tensors(self._paths[index]))

    def include(self, other: "Dataset", labels: int) -> None:
        """Takes in a random sample of another's examples, until they have so many labels."""
        for index in random.sample(range(len(other)), len(other)):
            if labels <= 0:
                break
            self._paths.append(other._paths[index])
            self.numbers.append(other.numbers[index])
            self.labels.append(other.labels[index])
            labels -= other.labels[index]

    def add(self, number: int, example: Example) -> None:
        labels = len(example.positions)
        path = self._workspace.work / f"{self._name}-{number:08}-{labels}.safetensors"
        self._workspace.write_tensors(path, example._asdict())
        self._paths.append(path)
        self.numbers.append(number)
        self.labels.append(labels)
        self.bytes += path.stat().st_size


class Splits:
    """A run's training and held-out datasets."""

    def __init__(self, workspace: Workspace) -> None:
        self.training, self.held_out = (
            Dataset(workspace, "training"),
            Dataset(workspace, "held-out"),
        )

    @property
    def bytes(self) -> int:
        return self.training.bytes + self.held_out.bytes
