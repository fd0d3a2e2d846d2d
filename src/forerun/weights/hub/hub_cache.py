"""The models in the hub's cache, which other programs share. Nothing here uses the network."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from forerun.weights.hub.gguf_choice import models_among, without_part
from forerun.weights.hub.hub_names import HubName

if TYPE_CHECKING:  # slow to import
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo, HFCacheInfo


class Download(NamedTuple):
    """One model in the hub's cache: a GGUF model, or all of a repository's other files."""

    name: HubName
    snapshot: Path  # the folder of its main branch, or else of its latest revision
    files: list["CachedFileInfo"]  # of every revision
    repo: "CachedRepoInfo"
    cache: "HFCacheInfo"  # of this repository alone, since two can have the same commit

    @property
    def size(self) -> int:
        """With any downloads that were left unfinished, if it is its repository's only model."""
        blobs = self.repo.repo_path / "blobs"
        unfinished = blobs.glob("*.incomplete") if self._is_whole_repo else ()
        sizes = {file.blob_path: file.size_on_disk for file in self.files}
        return sum(sizes.values()) + sum(path.stat().st_size for path in unfinished)

    def delete(self) -> None:
        if self._is_whole_repo:
            commits = (revision.commit_hash for revision in self.repo.revisions)
            self.cache.delete_revisions(*commits).execute()
        else:
            self.cache.delete_files(*self.files).execute()

    @property
    def _is_whole_repo(self) -> bool:
        return len(self.files) == sum(len(revision.files) for revision in self.repo.revisions)


def cached_repos() -> list[str]:
    """The ids of the cached repositories. Unlike `downloads`, this takes only microseconds."""
    from huggingface_hub import constants

    with contextlib.suppress(OSError):
        folders = (name.split("--") for name in os.listdir(constants.HF_HUB_CACHE))
        return ["/".join(parts) for kind, *parts in folders if kind == "models"]
    return []


def downloads() -> list[Download]:
    from huggingface_hub import constants, scan_cache_dir

    if not cached_repos():
        return []
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    repos = sorted((r for r in cache.repos if r.repo_type == "model"), key=lambda r: r.repo_id)
    return [
        one for repo in repos for one in _models_of(repo, replace(cache, repos=frozenset([repo])))
    ]


def _models_of(repo: "CachedRepoInfo", cache: "HFCacheInfo") -> Iterator[Download]:
    groups: dict[str | None, list[CachedFileInfo]] = defaultdict(list)
    newest: dict[str | None, CachedRevisionInfo] = {}
    for revision in sorted(repo.revisions, key=lambda r: ("main" in r.refs, r.last_modified)):
        names = {
            f.file_path.relative_to(revision.snapshot_path).as_posix(): f for f in revision.files
        }
        first_parts = {without_part(name): name for name in models_among(names)}
        for name, file in names.items():
            model = first_parts.get(without_part(name))
            groups[model].append(file)
            newest[model] = revision
    # Beside a single GGUF model, a few small files such as a config are no model of their own.
    has_weights = any(file.file_name.endswith(".safetensors") for file in groups.get(None, ()))
    if None in groups and len(groups) > 1 and not has_weights:
        rest = groups.pop(None)
        if len(groups) == 1:
            next(iter(groups.values())).extend(rest)
    for model, files in groups.items():
        revision = newest[model]
        branch = None if "main" in revision.refs else min(revision.refs or [revision.commit_hash])
        yield Download(
            HubName(repo.repo_id, branch, model), revision.snapshot_path, files, repo, cache
        )
