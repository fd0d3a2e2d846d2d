"""What can be said of a model without loading it, and the names that it goes by."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from forerun.chat.answers import reasoning
from forerun.chat.templates.template import template_source
from forerun.errors import ModelError
from forerun.models.infill_markers import REQUIRED, SPELLINGS, setting_for
from forerun.runtime.model import Model, open_checkpoint
from forerun.runtime.placement import require_torch
from forerun.weights.checkpoint import TOKENIZER, TOKENIZER_CONFIG
from forerun.weights.hub.gguf_choice import quantisation_of, without_part
from forerun.weights.hub.hub_cache import Download
from forerun.weights.location import locate_download
from forerun.weights.packed.layout import PRECISIONS, Layout

_CAUSAL_LM = re.compile("ForCausalLM|LMHeadModel")
_DECORATION = re.compile(r"^(https?://)?(hf\.co/|huggingface\.co/)|:latest$")


class ModelInfo(NamedTuple):
    """The facts about a model that clients ask for."""

    name: str
    identity: str
    family: str
    quantisation: str  # of a GGUF file, going by its name
    parameters: int
    size: int  # of its files of weights, in bytes
    modified: float
    context: int  # the longest that it allows; 0 if only PyTorch can tell
    width: int
    template: str
    embeds: bool
    infills: bool

    @property
    def thinks(self) -> bool:
        return reasoning.CLOSE in self.template or "<|channel" in self.template


def describe(model: Model) -> ModelInfo:
    """Raises if the model's weights are missing. It does not build the tokenizer, which is slow."""
    checkpoint, config = model.checkpoint, model.config
    files, settings = checkpoint.weight_files(), checkpoint.json(TOKENIZER_CONFIG)
    size = sum(path.stat().st_size for path in files)
    vocabulary = "" if model.is_gguf else checkpoint.text(TOKENIZER, required=True) or ""
    parameters, context, width = size // 2, config.get("max_position_embeddings"), 0
    if not model.not_native:
        spec = model.spec
        tensors = Layout(spec, PRECISIONS["q8"]).distinct_tensors
        parameters = sum(math.prod(tensor.shape) for tensor in tensors)
        context, width = spec.context, spec.hidden
    return ModelInfo(
        name=model.name,
        identity=checkpoint.identity,
        family=str(config.get("model_type")),
        quantisation=quantisation_of(files[0].name) if model.is_gguf else "",
        parameters=parameters,
        size=size,
        modified=files[0].stat().st_mtime,
        context=context if isinstance(context, int) else 0,
        width=width,
        template=template_source(checkpoint, settings, "default") or "",
        embeds=bool(model.pooling),
        infills=all(
            setting_for(role) in settings or any(f'"{s}"' in vocabulary for s in SPELLINGS[role])
            for role in REQUIRED
        ),
    )


def open_download(download: Download) -> Model:
    """Opens a model in the hub's cache. Raises ModelError for what is no language model."""
    model = Model(open_checkpoint(locate_download(download)))
    if model.not_native and not _CAUSAL_LM.search(str(model.config.get("architectures"))):
        raise ModelError(f"{model.name} is not a causal language model")
    return model


def describe_download(download: Download) -> ModelInfo:
    """Raises ModelError for a model that cannot be served as it is."""
    model = open_download(download)
    if model.not_native:
        require_torch(model.name, model.not_native)
    return describe(model)


def plain_name(name: str) -> str:
    """A name as it is compared: in lower case, and without what Ollama's clients add to it."""
    return _DECORATION.sub("", name.strip().lower())


def aliases(name: str) -> set[str]:
    """The plain names of a model: with and without its owner, its folder and its quantisation."""
    name = plain_name(name)
    repo, _, file = name.partition("@")[0].rpartition(":")
    if not repo or Path(name).drive or not file.endswith(".gguf"):
        short = Path(name).name
        return {name, name.partition("@")[0], short, short.partition("@")[0], without_part(short)}
    repos = repo, Path(repo).name
    tagged = (f"{repo}:{quantisation_of(file)}" for repo in repos)
    return {name, *repos, *tagged, Path(file).name, without_part(Path(file).name)}
