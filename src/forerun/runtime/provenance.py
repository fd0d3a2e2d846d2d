"""What a trained drafter records of its target, in forerun.json beside its weights."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass

from forerun.errors import InputError, ModelError
from forerun.runtime.model import Model
from forerun.utils.checks import check_integer, check_number, check_text
from forerun.weights.checkpoint import RECORD as RECORD
from forerun.weights.checkpoint import Checkpoint

FORMAT_VERSION = 1
# By so much a trained drafter has to win its race. A smaller gain is lost in a machine's noise.
MIN_GAIN = 1.03

# Tuning changes whole matrices, so a sample of the bytes shows it.
_SAMPLES, _SAMPLE_BYTES = 1024, 256

_log = logging.getLogger("forerun")


@dataclass(frozen=True)
class Provenance:
    """What a drafter was trained for. The names of these fields are stored."""

    kind: str
    target: str  # its name, for messages
    target_weights: str
    target_tokenizer: str
    acceptance: float  # of its first guesses, on held-out answers

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"

    def check_fits(self, target: Model, name: str) -> None:
        if self.target_tokenizer != tokenizer_fingerprint(target):
            raise ModelError(
                f"{name} was trained for {self.target}, which has another tokenizer than "
                f"{target.name}; make one for this model with forerun train"
            )

    def warn_if_stale(self, target: Model, name: str) -> None:
        if self.target_weights != weights_fingerprint(target.checkpoint):
            _log.warning(
                "%s was trained for other weights (%s at the time) than those of %s; the output "
                "stays the same, but training it again may be faster",
                *(name, self.target, target.name),
            )


def checked_provenance(checkpoint: Checkpoint, target: Model) -> Provenance | None:
    """A trained drafter's record, if it has one. Raises if that is for another tokenizer."""
    if record := _read_provenance(checkpoint):
        record.check_fits(target, checkpoint.name)
    return record


def _read_provenance(checkpoint: Checkpoint) -> Provenance | None:
    if checkpoint.text(RECORD) is None:
        return None
    record = checkpoint.json(RECORD)
    try:
        if check_integer("format_version", record.get("format_version", 0), 1) > FORMAT_VERSION:
            raise ModelError(f"{checkpoint.name} was trained by a newer Forerun; upgrade to use it")
        texts = ("kind", "target", "target_weights", "target_tokenizer")
        return Provenance(
            **{key: check_text(key, record.get(key)) for key in texts},
            acceptance=check_number("acceptance", record.get("acceptance", -1), 0, 1),
        )
    except InputError as error:
        raise ModelError(
            f"{checkpoint.name}, {RECORD}: {error}; mend the file or delete it"
        ) from None


def weights_fingerprint(checkpoint: Checkpoint) -> str:
    """Hashes a sample of the weights' files, so it does not depend on path or precision."""
    digest = hashlib.sha256()
    for path in checkpoint.weight_files():
        size = path.stat().st_size
        with path.open("rb", buffering=0) as stream:
            for sample in range(_SAMPLES):
                stream.seek(size * sample // _SAMPLES)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def tokenizer_fingerprint(model: Model) -> str:
    """Hashes the middle of the vocabulary, since formats differ in their special tokens."""
    core = model.tokenizer.core
    step = 1 << max(core.get_vocab_size().bit_length() - 9, 0)
    spellings = [core.id_to_token(index * step) for index in range(32, 224)]
    return hashlib.sha256(json.dumps(spellings).encode()).hexdigest()
