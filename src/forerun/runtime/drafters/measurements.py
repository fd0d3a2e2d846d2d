"""What has been measured of a target's drafters on this machine. It overrules `auto`'s guesses."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping, Sequence

from forerun.config import LOOKUP
from forerun.errors import InputError
from forerun.runtime.drafters.offers import Offer
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.provenance import MIN_GAIN
from forerun.utils.checks import check_integer, check_number
from forerun.utils.files import atomic_path, cache_folder, parse_json, read_text
from forerun.weights.packed.packed_cache import file_id

FORMAT_VERSION = 1

# A drafter is on trial for its first guesses, which are counted across runs. One that is wired
# wrongly gets about 10% of them right, and unusual text takes up to half off a sound one's share.
_MIN_GUESSES, _MAX_GUESSES = 32, 200
_POOR_SHARE = 0.4  # of the expected acceptance

_log = logging.getLogger("forerun")


class Measurements:
    """One target's file in the cache: `forerun check`'s speed-ups, and the tallies of trials."""

    def __init__(self, target: TargetLoader) -> None:
        key = file_id(f"{target.identity} {target.precision_name} {target.on_gpu}")
        self.path = cache_folder() / "measurements" / f"{key}.json"
        self._speedups: dict[str, float] = {}
        self._entrant = ""  # a drafter that was named to `check`, and won
        self._tallies: dict[str, tuple[int, int]] = {}  # right guesses, and all guesses
        try:
            self._read()
        except InputError as error:
            _log.warning("passing over what was measured of drafters: %s; delete it", error)

    def applied_to(self, offers: Sequence[Offer]) -> list[Offer]:
        """Puts the measured offers in their measured order, and leaves out those that failed."""
        speedups, entrant, reason = self._speedups, self._entrant, "forerun check has measured it"
        is_there = os.path.exists(entrant) or not os.path.isabs(entrant)
        if entrant in speedups and is_there and all(one.name != entrant for one in offers):
            offers = [*offers, Offer(entrant, "", 0)]
        measured = (
            offer._replace(gain=speedups[offer.name], reason=reason)
            for offer in offers
            if offer.name in speedups
        )
        ranked = iter(sorted(measured, key=lambda offer: offer.gain, reverse=True))
        lookup = speedups.get(LOOKUP.name, 0)
        return [
            offer
            for offer in (next(ranked) if one.name in speedups else one for one in offers)
            if MIN_GAIN * speedups.get(offer.name, lookup) >= lookup and not self.is_poor(offer)
        ]

    def save_check(self, speedups: Mapping[str, float], entrant: str = "") -> bool:
        """Replaces all earlier measurements. Returns whether the file could be written."""
        self._speedups, self._entrant, self._tallies = dict(speedups), entrant, {}
        return self._write()

    def is_on_trial(self, offer: Offer) -> bool:
        return bool(offer.acceptance) and self.tally(offer)[1] < _MAX_GUESSES

    def tally(self, offer: Offer) -> tuple[int, int]:
        return self._tallies.get(_tally_key(offer), (0, 0))

    def add_to_tally(self, offer: Offer, hits: int, guesses: int) -> None:
        with contextlib.suppress(InputError):
            self._read()  # another process may have written meanwhile
        earlier = self.tally(offer)
        self._tallies[_tally_key(offer)] = earlier[0] + hits, earlier[1] + guesses
        self._write()

    def is_poor(self, offer: Offer) -> bool:
        hits, guesses = self.tally(offer)
        return guesses >= _MIN_GUESSES and hits < _POOR_SHARE * offer.acceptance * guesses

    def _read(self) -> None:
        match parse_json(read_text(self.path), str(self.path)) if self.path.exists() else None:
            case {
                "format_version": version,
                "speedups": dict(speedups),
                "entrant": str(entrant),
                "hits": dict(hits),
                "guesses": dict(guesses),
            } if version == FORMAT_VERSION:
                where = f"a figure in {self.path}"
                for count in (*hits.values(), *guesses.values()):
                    check_integer(where, count, 0, 1 << 30)
                self._speedups = {k: check_number(where, v, 0, 1e3) for k, v in speedups.items()}
                self._entrant = entrant
                self._tallies = {key: (hits.get(key, 0), count) for key, count in guesses.items()}

    def _write(self) -> bool:
        content = {
            "format_version": FORMAT_VERSION,
            "speedups": self._speedups,
            "entrant": self._entrant,
            "hits": {key: hits for key, (hits, _) in self._tallies.items()},
            "guesses": {key: guesses for key, (_, guesses) in self._tallies.items()},
        }
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(self.path) as partial:
                partial.write_text(json.dumps(content))
            return True
        return False


def _tally_key(offer: Offer) -> str:
    """A folder that is trained again expects another acceptance, and so gets a new trial."""
    return f"{offer.name} {offer.acceptance:.4f}"
