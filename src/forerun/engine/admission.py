"""The queue: which waiting request joins the batch next, and who makes way for it."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from forerun.engine.request import Client, Request
from forerun.kv.manager import KvManager

# A request that waits for KV pages is passed by so many smaller ones, and then holds the queue.
_MOST_OVERTAKINGS = 32


def places_of(running: Iterable[Request]) -> Counter[Client]:
    return Counter(request.client for request in running)


def victim_of(running: Sequence[Request]) -> Request:
    """The youngest request of the client that has the most places."""
    places = places_of(running)
    return max(reversed(running), key=lambda request: places[request.client])


class Admission:
    """Shares the places of a batch equally among clients, and otherwise serves them in turn."""

    def __init__(self, kv: KvManager, max_running: int) -> None:
        self.waiting: deque[Request] = deque()  # any thread may add to it
        self._kv, self._max_running = kv, max_running
        self._turns = itertools.count()

    def add(self, requests: Sequence[Request]) -> None:
        client = Client(next(self._turns))
        for request in requests:
            request.client = client
        self.waiting.extend(requests)

    def put_back(self, request: Request) -> None:
        request.client.turn = -1
        self.waiting.appendleft(request)

    def withdraw(self) -> None:
        """Drops the requests that have been cancelled."""
        for request in [request for request in list(self.waiting) if request.ended]:
            self.waiting.remove(request)

    def next(self, running: Sequence[Request]) -> tuple[Request, list[Request]] | None:
        """Takes a request from the queue. Also returns those that have to leave the batch."""
        if not self.waiting:
            return None
        self.withdraw()
        firsts = {request.client: request for request in reversed(list(self.waiting))}
        places, passed = places_of(running), list[Client]()
        for client in sorted(firsts, key=lambda client: (places[client], client.turn)):
            if (request := firsts[client]).awaits_leader:
                continue
            if (victims := self._victims(request, running, places[client])) is not None:
                for other in passed:
                    other.overtaken += 1
                client.turn, client.overtaken = next(self._turns), 0
                self.waiting.remove(request)
                return request, victims
            if len(running) >= self._max_running or client.overtaken >= _MOST_OVERTAKINGS:
                break
            passed.append(client)
        return None

    def _victims(
        self, request: Request, running: Sequence[Request], own_places: int
    ) -> list[Request] | None:
        """None if there is no room even so. A client gives way only while it stays level."""
        pool, staying, victims = self._kv.pool, list(running), []
        lacking = self._kv.pages_for(len(request.sequence.tokens)) - pool.free
        # A page for each running request, or the newcomer would soon be pushed out again.
        while len(staying) >= self._max_running or lacking + len(staying) > 0:
            if max(places_of(staying).values(), default=0) < own_places + 2:
                return None
            victims.append(victim := victim_of(staying))
            staying.remove(victim)
            lacking -= self._kv.own_pages(victim.sequence.id)
        return victims
