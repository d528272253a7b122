"""The player's end of the connection, and the command line that a Unity build takes."""

import argparse
import io
import json
import struct
import sys
import time
from pathlib import Path

import grpc

from envs.unity import schema

CAPABILITIES = dict.fromkeys(
    ["base", "concatenated_pngs", "channel_mapping", "hybrid_actions", "buffers", "groups"], True
)


def command_line():
    """Return a parser of the flags that every stand-in player takes."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    parser.add_argument("-nographics", action="store_true")
    parser.add_argument("-batchmode", action="store_true")
    parser.add_argument("-logFile", "-logfile", dest="log")
    parser.add_argument("--protocol", default=schema.VERSION)
    parser.add_argument("--package", default="3.0.0")
    parser.add_argument("--never-connect", action="store_true")
    parser.add_argument("--quit-takes", type=float, default=0, metavar="SECONDS")
    return parser


class Wire:
    """A player's gRPC connection to the trainer, and the player's log."""

    def __init__(self, options):
        self._options = options
        self._log = Path(options.log).open("w") if options.log else sys.stdout  # noqa: SIM115
        self.log("started", sys.argv[1:])

    def log(self, event, *details):
        """Log an event as a line of JSON. Tests read these to see what reached the game."""
        print(json.dumps([event, *details]), file=self._log, flush=True)

    def connect(self):
        """Shake hands, and return the trainer's welcome and its first orders."""
        if self._options.never_connect or self._options.mlagents_port is None:
            self.play_alone()
        channel = grpc.insecure_channel(
            f"127.0.0.1:{self._options.mlagents_port}", [("grpc.enable_http_proxy", 0)]
        )
        self._exchange = channel.unary_unary(f"/{schema.SERVICE}/{schema.METHOD}")
        greeting = {"name": "AcademySingleton", "version": self._options.protocol}
        greeting |= {"package": self._options.package, "capabilities": CAPABILITIES}
        try:
            first = self._call(message({"greeting": greeting}).SerializeToString())
            second = self._call(message().SerializeToString())
        except grpc.RpcError:
            self.play_alone()
        if not first.input.welcome.HasField("capabilities") or not second.input.HasField("step"):
            self.play_alone()
        self.log("welcome", first.input.welcome.seed, first.input.welcome.num_areas)
        return first.input.welcome, second.input.step

    def exchange(self, request):
        """Send a message and return the next orders. Quit on a refusal or a failed call."""
        try:
            answer = self._call(request)
        except grpc.RpcError:
            answer = schema.Envelope()
        if answer.header.status != schema.GO_ON or answer.input.step.command == 2:
            time.sleep(self._options.quit_takes)
            self.log("quit")
            sys.exit()
        return answer.input.step

    def play_alone(self):
        """Idle for ever, as a real player does when it finds no trainer."""
        self.log("playing alone")
        while True:
            time.sleep(60)

    def _call(self, request):
        return schema.Envelope.FromString(self._exchange(request))


def message(output=None, status=schema.GO_ON):
    """Return the envelope around a player's output."""
    return schema.Envelope(header={"status": status}, output=output)


def floats(values, shape=None, name="VectorSensor", properties=(1,)):
    """Return the fields of an uncompressed observation."""
    return {
        "shape": shape or [len(values)],
        "floats": {"packed": struct.pack(f"<{len(values)}f", *values)},
        "axis_properties": properties,
        "name": name,
    }


def png(pixels):
    """Return a PNG file of `pixels`, which are bytes of the shape [height, width, 3]."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
