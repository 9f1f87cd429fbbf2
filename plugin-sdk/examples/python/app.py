"""A plugin in Python, on the bare WIT world: it gives one text column title case."""

import json

import wit_world
from componentize_py_types import Err
from wit_world.imports import host


class Number(str):
    """A JSON number as its digits, which a float would round."""


def dump(value: object) -> str:
    if isinstance(value, Number):
        return value
    if isinstance(value, list):
        return "[" + ",".join(map(dump, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{dump(name)}:{dump(own)}" for name, own in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


class WitWorld(wit_world.WitWorld):
    column = ""

    def configure(self, setup: wit_world.Setup) -> wit_world.Traits:
        WitWorld.column = json.loads(setup.config).get("column")
        if not isinstance(self.column, str):
            raise Err('name the column, as in column = "NAME"')
        return wit_world.Traits(stateful=False, fingerprint="", needs_full=[])

    def process(self, events: bytes) -> None:
        # An empty line stands for other tables' events, and must come out in its place.
        lines = events.decode().split("\n")[:-1]
        host.emit("".join(f"{line and self.change(line)}\n" for line in lines).encode())

    def change(self, line: str) -> str:
        event = json.loads(line, parse_float=Number, parse_int=Number)
        for row in (event["before"], event["after"]):
            if row and type(row.get(self.column)) is str:
                row[self.column] = row[self.column].title()
        return dump(event)
