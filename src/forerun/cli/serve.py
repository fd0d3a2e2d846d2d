"""`forerun serve`."""

import importlib.util
import logging
from dataclasses import replace
from typing import Annotated

import typer

from forerun.cli.options import (
    EngineOptions,
    ModelList,
    SamplingDefaults,
    inline_or_file,
    with_groups,
)
from forerun.engine.scheduler import MAX_RUNNING
from forerun.errors import InputError, ResourceError, how_to_add
from forerun.runtime.placement import has_torch
from forerun.server.server_config import ServerConfig, parse_replicas
from forerun.utils.checks import check_choice, check_text
from forerun.utils.sizes import parse_size


@with_groups
def serve(
    engine: EngineOptions,
    defaults: SamplingDefaults,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL...", help="The same as --model.")
    ] = None,
    model: ModelList = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            envvar="FORERUN_API_KEY",
            help="Clients must send one. Repeatable.",
        ),
    ] = None,
    admin_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="FORERUN_ADMIN_KEY", help="Opens /admin/drafter."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let this site's pages call the server. Repeatable."),
    ] = None,
    max_running: Annotated[
        int, typer.Option(metavar="N", help="Most answers in the batch.")
    ] = MAX_RUNNING,
    max_waiting: Annotated[int, typer.Option(metavar="N", help="Most answers in the queue.")] = 256,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The largest request.")] = "16MB",
    stall_seconds: Annotated[
        float, typer.Option(metavar="S", help="Drop a client that stops reading or sending.")
    ] = 30,
    replicas: Annotated[
        str | None, typer.Option(metavar="N|MIN-MAX", help="Run so many engines on Ray Serve.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A cluster. Default: a local Ray.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="What replies call the model.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE", help="A Jinja template, in place of the model's.")
    ] = None,
    disk_cache: Annotated[
        str,
        typer.Option(
            metavar="auto|off|SIZE",
            help="Keep long prompts on disk: auto those from this machine, a size everyone's.",
        ),
    ] = "auto",
    learn: Annotated[
        bool,
        typer.Option(
            "--learn",
            help="Keep prompts and answers on disk, and train the draft model on them while idle. "
            "All callers' requests are learnt from, except those with a cache_salt or "
            "cache_prompt: false.",
        ),
    ] = False,
    log_level: Annotated[
        str, typer.Option(metavar="LEVEL", help="info logs each request; warning or error less.")
    ] = "info",
) -> None:
    """Serve the APIs of OpenAI, Anthropic and Ollama, and a chat page.

    Sampling options are defaults for requests. Each option can also come from a variable, such as
    FORERUN_PORT for --port.
    """
    config = replace(engine.config(disk_cache), learns=learn)
    level = check_choice("--log-level", log_level.lower(), ("debug", "info", "warning", "error"))
    logging.getLogger("forerun").setLevel(level.upper())
    models = [check_text("the model", name) for name in (*(names or ()), *(model or ()))]
    options = ServerConfig(
        host=host,
        port=port,
        api_keys=api_key or (),
        admin_key=admin_key,
        origins=[origin.rstrip("/").lower() for origin in allow_origin or ()],
        max_running=max_running,
        max_waiting=max_waiting,
        max_body=parse_size("--max-body", max_body),
        stall_seconds=stall_seconds,
        replicas=None if replicas is None else parse_replicas(replicas),
        ray_address=ray_address,
        served_name=served_model_name,
        chat_template=None if chat_template is None else inline_or_file(chat_template),
        log_level=logging.getLogger("forerun").level,
        defaults=defaults.params(),
    )
    if learn and options.replicas:
        raise InputError("--learn needs one engine for each model; leave out --replicas, or it")
    if learn and not has_torch():
        raise ResourceError(f"--learn needs PyTorch; {how_to_add('train')}")
    if options.replicas and not importlib.util.find_spec("ray"):
        raise ResourceError(f"--replicas needs Ray Serve; {how_to_add('ray')}")
    if options.replicas and engine.threads is None and not ray_address:
        config = replace(config, threads=max(config.threads // options.replicas[1], 1))
    from forerun.server import process  # FastAPI is slow to import

    process.serve(models, config, options)
