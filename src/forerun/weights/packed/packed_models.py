"""Lists and removes the files in the cache of packed weights."""

import re
from pathlib import Path
from typing import NamedTuple

from forerun.errors import ResourceError
from forerun.utils.files import cache_folder, when_closed
from forerun.weights.packed.packed_cache import file_label, packing_lock

# A killed process leaves a file with the .part suffix.
_FILE = re.compile(r"((.+)-([0-9a-f]{12})-(\w+)\.packed)(\.\d+\.part)?")


class PackedModel(NamedTuple):
    """One file of the cache."""

    name: str
    id: str  # tells models of one name apart
    precision: str
    size: int
    time: float
    path: Path
    final_path: Path  # `path` without any .part suffix

    def matches(self, name: str) -> bool:
        return name == self.id or file_label(name) == self.name

    def remove(self) -> None:
        try:
            with packing_lock(self.final_path):
                when_closed(self.path.unlink, True)
        except OSError as error:
            raise ResourceError(f"cannot remove {self.path}: {error.strerror}") from None


def packed_models() -> list[PackedModel]:
    models = []
    for path in sorted(cache_folder().glob("*.packed*")):
        if (found := _FILE.fullmatch(path.name)) and path.is_file():
            final_name, name, id, precision, _ = found.groups()
            precision = precision.removesuffix("_mixed")  # to users, a draft model is at q4
            status = path.stat()
            facts = status.st_size, status.st_mtime, path, path.with_name(final_name)
            models.append(PackedModel(name, id, precision, *facts))
    return models
