"""Work that one thread does while another waits for it."""

from collections.abc import Callable
from concurrent.futures import Future


class DeferredCall:
    """A function call whose completion is signalled by the future `done`. Not cancellable."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()

    def do(self) -> None:
        try:
            self._work()
        except Exception as error:
            self.done.set_exception(error)
        else:
            self.done.set_result(None)
