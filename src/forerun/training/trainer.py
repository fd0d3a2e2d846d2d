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

_WARM_UP = 0.04
_CHECKPOINTS, _MOST_SECONDS_UNSAVED = 5, 300
_LARGEST_GRADIENT = 1.0
# The loss has diverged once its moving average is this many times its first value, and more.
_DIVERGED, _AVERAGE_STEP = 3, 0.1
_STATE = "state.safetensors"

_log = logging.getLogger("forerun")


def _batches(dataset: Dataset, order: Sequence[int], labels: int) -> Iterator[list[Example]]:
    batch: list[Example] = []
    for index in order:
        batch.append(dataset[index])
        # Long prompts fill a batch as well, or memory would have no limit.
        sizes = (max(len(one.positions), len(one.tokens) // 3) for one in batch)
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
    ) -> None:
        self._learner, self._data, self._workspace = learner, data, workspace
        self._publish = publish
        torch.manual_seed(0)
        self._optimiser = learner.start(data.training, device)
        self._peaks = [group["lr"] * workspace.caution for group in self._optimiser.param_groups]
        self._tuned = {n: w for n, w in learner.network.named_parameters() if w.requires_grad}
        self._first_loss = self._loss = math.nan
        self.progress = self._epochs = 0.0
        if has_begun(workspace):
            self._restore()
        else:
            self.at_first = self.best = self._acceptance()
            _log.info("before training, held-out acceptance is %.1f%%", 100 * self.best)
            publish(self.best)  # training may never beat it

    def run(self, deadline: float, show_progress: Callable[[], None]) -> None:
        """`deadline` is on the workspace's clock."""
        workspace, most_epochs = self._workspace, self._learner.most_epochs
        saved_progress, saved_at, saving_seconds = self.progress, workspace.seconds, 0.0
        batches, labels = self.shuffled(), sum(self._data.training.labels)
        while self.progress < 1:
            started, batch = workspace.seconds, next(batches)
            self._step(batch)
            now, epochs = workspace.seconds, sum(len(one.positions) for one in batch) / labels
            self._epochs += epochs
            # The step's share of the time that was left, or of the epochs if that is more.
            share = (now - started) / max(deadline - saving_seconds - started, 1e-9)
            self.progress = min(
                self.progress + max(share * (1 - self.progress), epochs / most_epochs), 1
            )
            show_progress()
            due = min(saved_progress + 1 / _CHECKPOINTS, 1)
            if self.progress >= due or now - saved_at > _MOST_SECONDS_UNSAVED:
                self._checkpoint()
                saved_progress, saved_at = self.progress, workspace.seconds
                saving_seconds = saved_at - now

    def shuffled(self) -> Iterator[list[Example]]:
        dataset, shuffler = self._data.training, random.Random(self._epochs)
        while True:
            order = shuffler.sample(range(len(dataset)), len(dataset))
            yield from _batches(dataset, order, self._learner.labels_a_step)

    def _step(self, batch: Sequence[Example]) -> None:
        rate = min(0.1 + self.progress / _WARM_UP, 1 - self.progress)
        for group, peak in zip(self._optimiser.param_groups, self._peaks, strict=True):
            group["lr"] = peak * rate
        loss = self._learner.loss(batch)
        torch.autograd.backward(loss)
        size = torch.nn.utils.clip_grad_norm_(self._tuned.values(), _LARGEST_GRADIENT)
        value = float(loss.detach())
        if math.isnan(self._first_loss):
            self._first_loss = self._loss = value
        self._loss += _AVERAGE_STEP * (value - self._loss)
        if not (self._loss < _DIVERGED * (self._first_loss + 1) and size.isfinite()):
            raise self._diverged(f"the loss went from {self._first_loss:.3g} to {value:.3g}")
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _diverged(self, symptom: str) -> TrainingError:
        self._workspace.caution /= 2
        self._workspace.save_clock()
        kept = "the last good checkpoint is" if has_begun(self._workspace) else "the data are"
        return TrainingError(
            f"training diverged: {symptom}; {kept} kept in {self._workspace.folder}, and the same "
            "command goes on from there at half the learning rate"
        )

    @torch.no_grad()
    def _acceptance(self) -> float:
        dataset = self._data.held_out
        batches = _batches(dataset, range(len(dataset)), self._learner.labels_a_step)
        return float(torch.cat([self._learner.hits(batch) for batch in batches]).float().mean())

    def _checkpoint(self) -> None:
        if not all(weights.isfinite().all() for weights in self._tuned.values()):
            raise self._diverged("the weights are no longer finite")
        acceptance = self._acceptance()
        _log.info(
            "%.1f min: %.1f epochs, loss %.3f, held-out acceptance %.1f%%",
            *(self._workspace.seconds / 60, self._epochs, self._loss, 100 * acceptance),
        )
        if acceptance >= self.best:
            self.best = acceptance
            self._publish(acceptance)
        state = {f"weights.{name}": weights for name, weights in self._tuned.items()}
        for name, weights in self._tuned.items():
            moments = self._optimiser.state[weights]
            state |= {f"{key}.{name}": value for key, value in moments.items()}
        figures = torch.tensor([self.progress, self._epochs, self.at_first, self.best])
        self._workspace.write_tensors(self._workspace.work / _STATE, {**state, "figures": figures})
        self._workspace.save_clock()

    @torch.no_grad()
    def _restore(self) -> None:
        state = self._workspace.read_tensors(self._workspace.work / _STATE)
        self.progress, self._epochs, self.at_first, self.best = state.pop("figures").tolist()
        for key, value in state.items():
            kind, _, name = key.partition(".")
            if kind == "weights":
                self._tuned[name].copy_(value)
            else:
                weights = self._tuned[name]
                self._optimiser.state[weights][kind] = value.to(weights.device, copy=True)


def has_begun(workspace: Workspace) -> bool:
    return (workspace.work / _STATE).exists()
