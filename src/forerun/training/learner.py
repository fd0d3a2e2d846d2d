"""What the fitting loop needs from each kind of drafter."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from forerun.training.dataset import Dataset, Example


class Learner(Protocol):
    """One kind of drafter in training: its network, its loss and its files."""

    taps: tuple[int, ...]  # the target's layers whose inputs it needs
    weights: int  # how many it has
    state_bytes: int  # of the hidden states of one token
    start_operations: float  # roughly, for the time that `start` takes
    data_share: float  # of the time, which goes to making data
    labels_a_step: int
    most_epochs: int

    def start(self, training: Dataset, device: torch.device) -> torch.optim.Optimizer:
        """Makes `network`, and an optimiser with the peak learning rates."""

    @property
    def network(self) -> torch.nn.Module: ...

    def loss(self, examples: Sequence[Example]) -> torch.Tensor: ...

    def hits(self, examples: Sequence[Example]) -> torch.Tensor:
        """Whether its first guess is the target's first choice, at each label that is guessed."""

    def texts(self) -> Mapping[str, str]:
        """The drafter's files other than its weights, by name."""

    def tensors(self) -> Mapping[str, torch.Tensor]: ...
