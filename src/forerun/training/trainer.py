"""The training loop. Its schedule follows the clock, so that it ends on time on any machine."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence

import torch

from forerun.errors import TrainingError
from forerun.training.dataset import Dataset, Example, Splits
from forerun.training.learner import Learner
from forerun.training.workspace import Workspace

_WARM_UP_SHARE = 0.04  # of the run's progress
_TRAINING_CHECKPOINTS = 5  # in a run, or more if it is long
_MAX_SECONDS_UNSAVED = 300
_MAX_GRADIENT_NORM = 1.0
# The loss has diverged once its moving average reaches this many times (its first value + 1).
_DIVERGENCE_FACTOR = 3
_LOSS_SMOOTHING = 0.1  # the weight of the latest loss in that average
_TRAINING_CHECKPOINT_FILE = "state.safetensors"

_log = logging.getLogger("forerun")


def _batches(dataset: Dataset, order: Sequence[int], labels: int) -> Iterator[list[Example]]:
    batch: list[Example] = []
    for index in order:
        batch.append(dataset[index])
        # Prompt tokens count toward the size too, or long prompts would take unbounded memory.
        sizes = (max(len(example.positions), len(example.tokens) // 3) for example in batch)
        if sum(sizes) >= labels:
            yield batch
            batch = []
    if batch:
        yield batch


class Trainer:
    """Trains a learner, and calls `publish` with the held-out acceptance of each new best."""

    def __init__(
        self,
        learner: Learner,
        data: Splits,
        workspace: Workspace,
        device: torch.device,
        publish: Callable[[float], None],
        can_resume: bool = True,
    ) -> None:
        self._learner, self._data, self._workspace = learner, data, workspace
        self._publish, self._can_resume = publish, can_resume
        torch.manual_seed(0)
        self._optimiser = learner.start(data.training, device)
        self._peak_rates = [
            group["lr"] * workspace.learning_rate_scale for group in self._optimiser.param_groups
        ]
        self._tuned = {n: w for n, w in learner.network.named_parameters() if w.requires_grad}
        self._first_loss = self._loss = math.nan
        self.progress = self._epochs = 0.0
        if has_training_checkpoint(workspace):
            self._restore()
        else:
            self.initial_acceptance = self.best_acceptance = self._acceptance()
            _log.info("before training, held-out acceptance is %.1f%%", 100 * self.best_acceptance)
            publish(self.best_acceptance)  # training may never beat the initial weights

    def run(self, deadline: float, show_progress: Callable[[], None]) -> None:
        """Trains until `deadline`, on the workspace's clock, or the learner's last epoch."""
        workspace, max_epochs = self._workspace, self._learner.max_epochs
        saved_progress, saved_at, saving_seconds = self.progress, workspace.seconds, 0.0
        batches, labels = self.shuffled_batches(), sum(self._data.training.labels)
        while self.progress < 1:
            started, batch = workspace.seconds, next(batches)
            self._step(batch)
            now = workspace.seconds
            epochs = sum(len(example.positions) for example in batch) / labels
            self._epochs += epochs
            # The step's share of the time that was left, or of the epochs if that is more.
            share = (now - started) / max(deadline - saving_seconds - started, 1e-9)
            self.progress = min(
                self.progress + max(share * (1 - self.progress), epochs / max_epochs), 1
            )
            show_progress()
            due = min(saved_progress + 1 / _TRAINING_CHECKPOINTS, 1)
            if self.progress >= due or now - saved_at > _MAX_SECONDS_UNSAVED:
                self._save_training_checkpoint()
                saved_progress, saved_at = self.progress, workspace.seconds
                saving_seconds = saved_at - now

    def shuffled_batches(self) -> Iterator[list[Example]]:
        dataset, shuffler = self._data.training, random.Random(self._epochs)
        while True:
            order = shuffler.sample(range(len(dataset)), len(dataset))
            yield from _batches(dataset, order, self._learner.labels_per_step)

    def _step(self, batch: Sequence[Example]) -> None:
        rate = min(0.1 + self.progress / _WARM_UP_SHARE, 1 - self.progress)
        for group, peak in zip(self._optimiser.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * rate
        loss = self._learner.loss(batch)
        torch.autograd.backward(loss)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._tuned.values(), _MAX_GRADIENT_NORM)
        value = float(loss.detach())
        if math.isnan(self._first_loss):
            self._first_loss = self._loss = value
        self._loss += _LOSS_SMOOTHING * (value - self._loss)
        if not (
            self._loss < _DIVERGENCE_FACTOR * (self._first_loss + 1) and gradient_norm.isfinite()
        ):
            raise self._diverged(f"the loss went from {self._first_loss:.3g} to {value:.3g}")
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _diverged(self, symptom: str) -> TrainingError:
        self._workspace.learning_rate_scale /= 2
        self._workspace.save_clock()
        kept = (
            "the last good checkpoint is"
            if has_training_checkpoint(self._workspace)
            else "the data are"
        )
        return TrainingError(
            f"training diverged: {symptom}; {kept} kept in {self._workspace.folder}, and the same "
            "command goes on from there at half the learning rate"
        )

    @torch.no_grad()
    def _acceptance(self) -> float:
        dataset = self._data.held_out
        batches = _batches(dataset, range(len(dataset)), self._learner.labels_per_step)
        return float(torch.cat([self._learner.hits(batch) for batch in batches]).float().mean())

    def _save_training_checkpoint(self) -> None:
        if not all(weights.isfinite().all() for weights in self._tuned.values()):
            raise self._diverged("the weights are no longer finite")
        acceptance = self._acceptance()
        _log.info(
            "%.1f min: %.1f epochs, loss %.3f, held-out acceptance %.1f%%",
            *(self._workspace.seconds / 60, self._epochs, self._loss, 100 * acceptance),
        )
        if acceptance >= self.best_acceptance:
            self.best_acceptance = acceptance
            self._publish(acceptance)
        if not self._can_resume:
            return
        tensors = {f"weights.{name}": weights for name, weights in self._tuned.items()}
        for name, weights in self._tuned.items():
            moments = self._optimiser.state[weights]
            tensors |= {f"{key}.{name}": value for key, value in moments.items()}
        figures = torch.tensor(
            [self.progress, self._epochs, self.initial_acceptance, self.best_acceptance]
        )
        self._workspace.write_tensors(
            self._workspace.work / _TRAINING_CHECKPOINT_FILE, {**tensors, "figures": figures}
        )
        self._workspace.save_clock()

    @torch.no_grad()
    def _restore(self) -> None:
        tensors = self._workspace.read_tensors(self._workspace.work / _TRAINING_CHECKPOINT_FILE)
        figures = tensors.pop("figures").tolist()
        self.progress, self._epochs, self.initial_acceptance, self.best_acceptance = figures
        for key, value in tensors.items():
            kind, _, name = key.partition(".")
            if kind == "weights":
                self._tuned[name].copy_(value)
            else:
                weights = self._tuned[name]
                self._optimiser.state[weights][kind] = value.to(weights.device, copy=True)


def has_training_checkpoint(workspace: Workspace) -> bool:
    return (workspace.work / _TRAINING_CHECKPOINT_FILE).exists()
