"""The list of drafters that have been trained on this machine, and have won their race."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from forerun.errors import ForerunError
from forerun.runtime.model import Model, open_checkpoint
from forerun.runtime.provenance import checked_provenance, weights_fingerprint
from forerun.utils.checks import check_number, check_text
from forerun.utils.files import atomic_path, cache_folder, parse_json, read_text

FORMAT_VERSION = 1

_log = logging.getLogger("forerun")


class Trained(NamedTuple):
    """An entry of the list. The names of these fields are stored."""

    folder: str
    speedup: float  # over plain decoding
    rival: str  # the model or head that it raced, if there was just one
    lead: float  # its speed over the rival's


def enlist(trained: Trained) -> bool:
    """Adds a drafter to the list. Returns False if the list cannot be written."""
    path = _entry(trained.folder)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as partial:
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **trained._asdict()}))
    except OSError as error:
        _log.warning("cannot list the drafter in %s: %s", path.parent, error.strerror)
        return False
    return True


def withdraw(folder: str) -> None:
    with contextlib.suppress(OSError):
        _entry(folder).unlink()


def _entry(folder: str) -> Path:
    return _folder() / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.json"


def trained_for(target: Model) -> Iterator[tuple[Trained, float]]:
    """The usable drafters that were trained for the target, oldest first, with their acceptance."""
    weights = ""
    for path in sorted(_folder().glob("*.json"), key=_written):
        try:
            trained = _read(path)
        except ForerunError as error:
            _log.warning("passing over a trained drafter: %s; delete %s", error, path)
            continue
        if not trained or not os.path.isdir(trained.folder):
            continue
        with contextlib.suppress(ForerunError):  # it is for another tokenizer
            if record := checked_provenance(open_checkpoint(trained.folder), target):
                weights = weights or weights_fingerprint(target.checkpoint)
                if record.target_weights == weights:
                    yield trained, record.acceptance


def _folder() -> Path:
    return cache_folder() / "trained"


def _written(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0


def _read(path: Path) -> Trained | None:
    entry = parse_json(read_text(path), str(path))
    if not isinstance(entry, dict) or entry.get("format_version") != FORMAT_VERSION:
        return None
    folder, rival = (check_text(key, entry.get(key)) for key in ("folder", "rival"))
    speedup, lead = (check_number(key, entry.get(key, -1), 0, 1e3) for key in ("speedup", "lead"))
    return Trained(folder, speedup, rival, lead)
