"""The messages of ML-Agents' protocol, communication version 1.5.0, under names of our own.

Only field numbers and wire types travel. So a map is declared as its list of entries, and a packed
list of floats or flags as plain bytes, which NumPy reads without making a Python object for each.
The classes are built here, as generated code would tie us to one release of protobuf.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "communicator_objects.UnityToExternalProto"
METHOD = "Exchange"
VERSION = "1.5.0"

# A header's status.
GO_ON, HANG_UP = 200, 400
# An input's command.
STEP, RESET = 0, 1
# An observation's compression.
PNG = 1
# The kind of action in players older than 1.3.0.
LEGACY_CONTINUOUS = 1

# number:name:type, with * for a list.
_MESSAGES = {
    "Envelope": "1:header:Header 2:output:Output 3:input:Input",
    "Header": "1:status:int32",
    "Output": "1:step:Reports 2:greeting:Greeting",
    "Input": "1:step:Orders 2:welcome:Welcome",
    "Greeting": "1:name:string 2:version:string 5:behaviours:*Announcement 7:package:string "
    "8:capabilities:Capabilities",
    "Welcome": "1:seed:int32 2:version:string 3:package:string 4:capabilities:Capabilities "
    "5:num_areas:int32",
    "Capabilities": "1:base:bool 2:concatenated_pngs:bool 3:channel_mapping:bool "
    "4:hybrid_actions:bool 5:analytics:bool 6:buffers:bool 7:groups:bool",
    "Announcement": "3:legacy_sizes:*int32 6:legacy_kind:int32 7:name:string 8:is_live:bool "
    "9:actions:ActionSizes",
    "ActionSizes": "1:continuous:int32 2:branch_count:int32 3:branches:*int32",
    "Reports": "2:behaviours:*BehaviourReports 3:side_channel:bytes",
    "BehaviourReports": "1:name:string 2:agents:AgentReports",
    "AgentReports": "1:each:*AgentReport",
    "AgentReport": "7:reward:float 8:done:bool 9:cut_short:bool 10:id:int32 11:forbidden:bytes "
    "13:observations:*Observation 14:group:int32 15:group_reward:float",
    "Observation": "1:shape:*int32 2:compression:int32 3:pngs:bytes 4:floats:Floats "
    "5:channel_mapping:*int32 6:axis_properties:*int32 7:purpose:int32 8:name:string",
    "Floats": "1:packed:bytes",
    "Orders": "1:behaviours:*BehaviourActions 4:command:int32 5:side_channel:bytes",
    "BehaviourActions": "1:name:string 2:agents:AgentActions",
    "AgentActions": "1:each:*AgentAction",
    "AgentAction": "1:legacy:bytes 6:continuous:bytes 7:discrete:*int32",
    # Only `.demo` files have these.
    "DemoHeader": "1:version:int32 3:records:int32",
    "DemoRecord": "1:report:AgentReport 2:action:AgentAction",
}


def _build() -> descriptor_pool.DescriptorPool:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="unity.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        declared = file.message_type.add(name=message)
        for number, name, kind in (field.split(":") for field in fields.split()):
            label = kinds.LABEL_REPEATED if kind[0] == "*" else kinds.LABEL_OPTIONAL
            field = declared.field.add(name=name, number=int(number), label=label)
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build()


def message_class(name: str) -> Any:
    """Return the protobuf class of one of the messages."""
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


Envelope = message_class("Envelope")
