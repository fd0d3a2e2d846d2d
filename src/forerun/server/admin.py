"""Reports on the drafters of a running server, and swaps them for others."""

import asyncio
import contextlib
import gc
import logging
import threading
from concurrent.futures import Future
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from forerun.config import DrafterSpecs, drafter_names
from forerun.engine.async_driver import AsyncDriver
from forerun.engine.engine import Engine
from forerun.errors import ForerunError, ResourceError
from forerun.runtime.runtime import Runtime
from forerun.server.apis.api_errors import ApiError, api_error_for, invalid, still_loading
from forerun.server.apis.validation import JsonObject
from forerun.speculation.policy.acceptance_monitor import AcceptanceMonitor
from forerun.utils.deferred import DeferredCall
from forerun.weights.hub import hub_client

_log = logging.getLogger("forerun")


class DrafterBody(JsonObject):
    model: str = ""
    draft: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=4096)]],
        Field(min_length=1, max_length=8),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ]


class Admin:
    """Implements `/admin/drafter` for one engine.

    `may_download` says whether a drafter may be fetched in place of one that has failed its trial.
    """

    def __init__(self, runtime: Runtime, driver: AsyncDriver, may_download: bool = True) -> None:
        self._runtime, self._driver, self._may_download = runtime, driver, may_download
        self._loading: list[str] | None = None
        self._swaps = 0
        self._warned: set[AcceptanceMonitor] = set()
        self._changing = threading.Lock()
        driver.engine.after_step = self._watch

    def status(self) -> dict[str, Any]:
        engine = self._driver.engine
        return {
            "draft": drafter_names(self._runtime.drafters.specs),
            "drafters": [
                {
                    "name": name,
                    "acceptance": monitor.recent,
                    "checks": monitor.checks,
                    "trained_acceptance": monitor.trained,
                    "degraded": monitor.degraded,
                }
                for name, monitor in engine.speculator.monitors().items()
            ],
            "loading": self._loading,
            "swaps": self._swaps,
        }

    async def replace(self, specs: DrafterSpecs) -> None:
        """Loads and swaps in new drafters. The swap completes even if the caller is cancelled."""
        await asyncio.wrap_future(self.start_replacing(specs))

    def start_replacing(self, specs: DrafterSpecs, may_download: bool = True) -> Future[None]:
        """Begins a swap, from any thread. The future raises `ApiError` if that fails."""
        if not self._changing.acquire(blocking=False):
            raise still_loading()
        self._loading = drafter_names(specs)
        call = DeferredCall(lambda: self._replace(specs, may_download))
        # A daemon, so that a long download cannot keep a stopped server alive.
        threading.Thread(target=call.do, daemon=True).start()
        return call.done

    def _replace(self, specs: DrafterSpecs, may_download: bool) -> None:
        try:
            with contextlib.nullcontext() if may_download else hub_client.offline():
                drafters = self._runtime.load_drafters(specs)
            self._driver.between_rounds(lambda engine: self._runtime.swap(drafters, engine))
            self._swaps += 1
            _log.info("drafting with %s", ", ".join(drafters.labels(specs)))
        except (ResourceError, MemoryError) as error:
            raise ApiError(
                507, f"{str(error) or 'out of memory'}; the old drafter serves on"
            ) from None
        except ForerunError as error:
            raise invalid("draft", f"{error}; the old drafter serves on") from None
        except Exception as error:
            raise api_error_for(error) from None
        finally:
            # The old drafter has reference cycles, and `gc.freeze` may have exempted it.
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            self._loading = None
            self._changing.release()

    def _watch(self, engine: Engine) -> None:
        """Replaces a drafter that has failed its trial, and warns of one that has degraded."""
        if self._runtime.drafters.fails_trial(engine.speculator):
            with contextlib.suppress(ApiError):  # it is being replaced anyway
                swap = self.start_replacing(self._runtime.drafters.specs, self._may_download)
                swap.add_done_callback(_warn_if_failed)
        degraded = {
            monitor: name
            for name, monitor in engine.speculator.monitors().items()
            if monitor.degraded
        }
        for monitor in degraded.keys() - self._warned:
            _log.warning(
                "%s now guesses right %.0f%% of the time, against %.0f%% when it was trained; "
                "train it again on prompts like today's",
                *(degraded[monitor], 100 * (monitor.recent or 0), 100 * (monitor.trained or 0)),
            )
        self._warned = set(degraded)


def _warn_if_failed(swap: Future[None]) -> None:
    if error := swap.exception():
        _log.warning("the drafter is not replaced until the next start: %s", error)
