"""A proxy that puts Postgres some milliseconds away, and notes each round trip."""

import asyncio
import threading
import time
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass
class Trip:
    statement: str
    began: float
    ended: float = float("inf")


class Distance:
    def __init__(self, url):
        self.seconds = 0
        self.trips = []
        self.chores = set()  # statements that are not counted
        self._port = urlsplit(url).port
        loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=loop.run_forever, daemon=True)
        self.thread.start()
        listening = asyncio.start_server(self._relay, "127.0.0.1", 0)
        server = asyncio.run_coroutine_threadsafe(listening, loop).result()
        self.url = url.replace(f":{self._port}/", f":{server.sockets[0].getsockname()[1]}/")

    def serial_trips(self, began, ended):
        """The longest series of trips in that time of which no two overlap."""
        series = []
        for trip in sorted(self.trips, key=lambda trip: trip.ended):
            free_since = series[-1].ended if series else began
            if free_since <= trip.began and trip.ended <= ended:
                series += [] if trip.statement in self.chores else [trip]
        return series

    async def _relay(self, client, to_client):
        server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        prepared = {}
        unanswered = []

        async def ask():
            while data := await client.read(1 << 20):
                if not unanswered:
                    unanswered.append(Trip(_statement(data, prepared), time.monotonic()))
                    self.trips += unanswered
                    await asyncio.sleep(self.seconds)
                to_server.write(data)
            to_server.close()

        async def answer():
            while data := await server.read(1 << 20):
                if unanswered:
                    unanswered.pop().ended = time.monotonic()
                to_client.write(data)
            to_client.close()

        await asyncio.gather(ask(), answer(), return_exceptions=True)


def _statement(data, prepared):
    """What the first of these messages of Postgres's protocol asks for."""
    first, second, *_ = [*data[5:].split(b"\0", 2), b""]
    match data[:1]:
        case b"P":
            prepared[first] = " ".join(second.decode(errors="replace").split())
            return f"PREPARE {prepared[first]}"
        case b"B":
            return prepared.get(second, "")
        case b"Q":
            return first.decode(errors="replace")
    return "CONNECT"
