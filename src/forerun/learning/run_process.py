"""The process of one training run, which computes only while the server lets it."""

import importlib
from multiprocessing.connection import Connection

from forerun.learning.run_plan import RunPlan, RunReport
from forerun.system.processes import become_background, set_paused, start_module

# oneDNN keeps a kernel for every shape that it meets, and each batch has new ones. A thousand of
# them, strewn over the heap, kept gigabytes from being used again.
_ENVIRONMENT = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32", "LRU_CACHE_CAPACITY": "32"}


class RunProcess:
    """The server's end."""

    def __init__(self, plan: RunPlan) -> None:
        self._process, connection = start_module(__name__, _ENVIRONMENT, pausable=True, quiet=True)
        self._connection = Connection(connection.detach())
        self._connection.send(plan)
        self.is_paused = False

    def pause(self, paused: bool) -> None:
        if paused != self.is_paused:
            set_paused(self._process, paused)
            self.is_paused = paused

    def outcome(self) -> RunReport | str | None:
        """The run's report, or why it has failed. None while it goes on."""
        try:
            return self._connection.recv() if self._connection.poll() else None
        except (EOFError, OSError):
            self.close()
            return f"its process ended with {self._process.returncode}"

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._connection.close()


if __name__ == "__main__":
    become_background()  # before PyTorch's slow import
    importlib.import_module("forerun.learning.background_run").main()
