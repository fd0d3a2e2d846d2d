"""What the training loop needs from each kind of drafter."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from forerun.training.dataset import Dataset, Example


class Learner(Protocol):
    """One kind of drafter in training: its network, its loss and its files."""

    taps: tuple[int, ...]  # the target's layers whose inputs it needs
    weights: int  # the number of parameters
    hidden_state_bytes: int  # stored for each token
    start_operations: float  # a rough operation count, to estimate the time that `start` takes
    data_share: float  # the fraction of the run's time that goes to generating data
    labels_per_step: int
    max_epochs: int

    def start(self, training: Dataset, device: torch.device) -> torch.optim.Optimizer:
        """Builds `network`, and returns an optimiser set to the peak learning rates."""

    @property
    def network(self) -> torch.nn.Module: ...

    def loss(self, examples: Sequence[Example]) -> torch.Tensor: ...

    def hits(self, examples: Sequence[Example]) -> torch.Tensor:
        """For each draftable label, whether the drafter's top token is the target's."""

    def texts(self) -> Mapping[str, str]:
        """The drafter's files other than its weights, by name."""

    def tensors(self) -> Mapping[str, torch.Tensor]: ...
