"""Logs what it can learn of the host, and raises on a row that says so."""

import os
import socket
import time

import wit_world
from wit_world.imports import host


def outcome(attempt):
    try:
        return repr(attempt())
    except OSError:
        return "refused"


class WitWorld(wit_world.WitWorld):
    def configure(self, setup):
        for name, attempt in {
            "variable": lambda: os.environ.get("SECRET"),
            "file": lambda: os.open("job.toml", os.O_RDONLY),
            "folder": lambda: os.listdir("."),
            "socket": socket.socket,
            "sleep": lambda: time.sleep(1e6),
            "clock": time.time,
            "random": lambda: os.urandom(2).hex(),
        }.items():
            print(name, outcome(attempt), flush=True)
        return wit_world.Traits(stateful=False, fingerprint="", needs_full=[])

    def process(self, events):
        if b'"fail"' in events:
            raise ValueError("it was told to")
        host.emit(events)
