"""Downloads a model and its drafter, so that loading them later needs no network."""

import logging
from collections.abc import Callable

from forerun.config import DrafterKind
from forerun.errors import ModelError
from forerun.runtime.drafters.measurements import Measurements
from forerun.runtime.drafters.offers import offers_for
from forerun.runtime.loaders.base import TargetLoader

_log = logging.getLogger("forerun")


def download_auto_drafter(target: TargetLoader, download: Callable[[str], object]) -> None:
    """Calls `download` with the name of the best drafter for `auto`, and the next if it fails."""
    for offer in (
        () if target.model.pooling else Measurements(target).applied_to(offers_for(target))
    ):
        try:
            if offer.kind is DrafterKind.CHECKPOINT:
                download(offer.name)
            return
        except ModelError as error:
            _log.warning("going on without %s: %s", offer.name, error)
