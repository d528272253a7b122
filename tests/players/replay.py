"""Sends the messages in a file, one line of hexadecimal each, and logs the trainer's answers.

After the last one it falls silent, or with `--loop-from N` goes on from that line.
"""

import itertools
from pathlib import Path

from tests.players import wire

if __name__ == "__main__":
    parser = wire.command_line()
    parser.add_argument("messages", type=Path)
    parser.add_argument("--loop-from", type=int)
    parser.add_argument("--quiet", action="store_true")
    options = parser.parse_args()
    messages = [bytes.fromhex(line) for line in options.messages.read_text().splitlines()]
    line = wire.Wire(options)
    line.connect()
    again = [] if options.loop_from is None else messages[options.loop_from :]
    for message in itertools.chain(messages, itertools.cycle(again)):
        orders = line.exchange(message)
        if not options.quiet:
            line.log("orders", orders.SerializeToString().hex())
    line.play_alone()
