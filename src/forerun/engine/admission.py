"""The queue: which waiting request joins the batch next, and which are preempted for it."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from forerun.engine.request import Client, Request
from forerun.kv.manager import KvManager

# A request that waits for KV pages lets this many smaller ones pass, and then blocks the queue.
_MAX_OVERTAKINGS = 32


def running_by_client(running: Iterable[Request]) -> Counter[Client]:
    return Counter(request.client for request in running)


def preemption_victim(running: Sequence[Request]) -> Request:
    """The newest request of the client that has the most requests running."""
    counts = running_by_client(running)
    return max(reversed(running), key=lambda request: counts[request.client])


class Admission:
    """Shares the batch equally among clients, and otherwise serves them in turn."""

    def __init__(self, kv: KvManager, max_running: int) -> None:
        self.waiting: deque[Request] = deque()  # any thread may add to it
        self._kv, self._max_running = kv, max_running
        self._turns = itertools.count()

    def add(self, requests: Sequence[Request]) -> None:
        """Queues the requests as one new client: they share a turn and a part of the batch."""
        client = Client(next(self._turns))
        for request in requests:
            request.client = client
        self.waiting.extend(requests)

    def put_back(self, request: Request) -> None:
        """Requeues a preempted request. Its client leads those with as many running."""
        request.client.turn = -1
        self.waiting.appendleft(request)

    def withdraw(self) -> None:
        """Drops the requests that have been cancelled."""
        for request in [request for request in list(self.waiting) if request.ended]:
            self.waiting.remove(request)

    def next(self, running: Sequence[Request]) -> tuple[Request, list[Request]] | None:
        """Dequeues the next request that fits, and returns it with the requests to preempt."""
        if not self.waiting:
            return None
        self.withdraw()
        firsts = {request.client: request for request in reversed(list(self.waiting))}
        counts, passed = running_by_client(running), list[Client]()
        for client in sorted(firsts, key=lambda client: (counts[client], client.turn)):
            if (request := firsts[client]).awaits_leader:
                continue
            if (victims := self._victims(request, running, counts[client])) is not None:
                for other in passed:
                    other.overtaken += 1
                client.turn, client.overtaken = next(self._turns), 0
                self.waiting.remove(request)
                return request, victims
            if len(running) >= self._max_running or client.overtaken >= _MAX_OVERTAKINGS:
                break
            passed.append(client)
        return None

    def _victims(
        self, request: Request, running: Sequence[Request], own_running: int
    ) -> list[Request] | None:
        """The requests to preempt so that `request` fits, or None if it cannot be made to fit.

        A client is preempted only if it keeps at least as many running as the newcomer's will have.
        """
        pool, staying, victims = self._kv.pool, list(running), []
        lacking = self._kv.pages_for(len(request.sequence.tokens)) - pool.free
        # Each running request needs a spare page, or the newcomer would soon be preempted.
        while len(staying) >= self._max_running or lacking + len(staying) > 0:
            if max(running_by_client(staying).values(), default=0) < own_running + 2:
                return None
            victims.append(victim := preemption_victim(staying))
            staying.remove(victim)
            lacking -= self._kv.own_pages(victim.sequence.id)
        return victims
