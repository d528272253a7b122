"""Writes the messages that the `replay` player sends."""

from envs.unity import schema
from tests.players import wire


def announcement(name, continuous=0, branches=()):
    """Return the fields that announce a behaviour and its action sizes."""
    sizes = {"continuous": continuous, "branch_count": len(branches), "branches": branches}
    return {"name": name, "is_live": True, "actions": sizes}


def report(unity_id, *observations, **fields):
    """Return an agent's report. Each observation is a list of numbers, or a dict of fields."""
    sensors = [wire.floats(each) if isinstance(each, list) else each for each in observations]
    return schema.message_class("AgentReport")(id=unity_id, observations=sensors, **fields)


def encode(reports=None, announce=(), side_channel=b"", status=schema.GO_ON):
    """Return the bytes of a player's message. `reports` lists each behaviour's reports."""
    listed = [{"name": name, "agents": {"each": each}} for name, each in (reports or {}).items()]
    output = {"step": {"behaviours": listed, "side_channel": side_channel}}
    output |= {"greeting": {"behaviours": announce}} if announce else {}
    return wire.message(output, status).SerializeToString()


def write_messages(folder, messages):
    """Write the messages to a file and return its path. Each is bytes, or `encode`'s arguments."""
    encoded = [each if isinstance(each, bytes) else encode(**each) for each in messages]
    path = folder / "messages.txt"
    path.write_text("".join(f"{each.hex()}\n" for each in encoded))
    return path
