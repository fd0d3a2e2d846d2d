"""Which models a server offers, and with which options each."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.chat.templates.template_sandbox import stop_worker
from forerun.config import AUTO, DEFAULT_MODEL, LOOKUP, DrafterKind, EngineConfig
from forerun.errors import InputError
from forerun.runtime.catalogue import ModelInfo, describe
from forerun.runtime.downloading import download_auto_drafter
from forerun.runtime.drafters.drafter_set import can_draft, check_drafters
from forerun.runtime.drafters.small_models import SMALL_MODELS
from forerun.runtime.model import Model, open_checkpoint
from forerun.runtime.placement import place_target
from forerun.server.server_config import ServerConfig


def default_among(pulled: Sequence[ModelInfo], config: EngineConfig, options: ServerConfig) -> str:
    """Forerun's own default model, unless only others are pulled: then the latest for chat."""
    names_one = config.drafters != _general(config).drafters or options != _unnamed(options)
    if names_one or any(info.name == DEFAULT_MODEL for info in pulled):
        return DEFAULT_MODEL
    drafters = {name for small in SMALL_MODELS for name in (small.chat, small.base)}
    chats = [info for info in pulled if info.template and not info.embeds]
    latest = max(chats, key=lambda info: (info.name not in drafters, info.modified), default=None)
    return latest.name if latest else DEFAULT_MODEL


def settings_for(
    info: ModelInfo, config: EngineConfig, options: ServerConfig, is_first: bool
) -> tuple[EngineConfig, ServerConfig]:
    """A name, a template and a drafter other than `auto` or `lookup` are the first model's."""
    context = config.context and min(config.context, info.context or config.context)
    config = replace(config, model=info.name, context=context)
    return (config, options) if is_first else (_general(config), _unnamed(options))


def fetched(names: Sequence[str], config: EngineConfig, options: ServerConfig) -> list[ModelInfo]:
    """Downloads and checks each model and its drafters now, since no request may download."""
    infos: dict[str, ModelInfo] = {}
    for name in names:
        model = Model.open(name)
        target = place_target(replace(config, model=name), model)  # refuses before the download
        if (info := describe(model)).identity in infos:
            raise InputError(f"{name} is named twice; leave one out")
        own, _ = settings_for(info, config, options, is_first=not infos)
        check_drafters(target, own)
        for spec in own.drafters if can_draft(target, own) else ():
            if spec == AUTO:
                download_auto_drafter(target, _download)
            elif spec.kind is DrafterKind.CHECKPOINT:
                _download(spec.name)
        infos[info.identity] = info
    stop_worker()  # this process renders no template
    return list(infos.values())


def _download(name: str) -> None:
    open_checkpoint(name).weight_files()


def _general(config: EngineConfig) -> EngineConfig:
    is_general = all(spec in (AUTO, LOOKUP) for spec in config.drafters)
    return config if is_general else replace(config, drafters=(AUTO,))


def _unnamed(options: ServerConfig) -> ServerConfig:
    return replace(options, served_name=None, chat_template=None)
