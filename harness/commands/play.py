"""The `play` command."""

from harness.commands.flags import Parser, counting_from
from harness.console.signals import Interrupts
from harness.spec.blocks.reporting import OWN
from harness.spec.draft import Setting


def main(arguments: list[str], interrupts: Interrupts) -> int:
    """Play one episode from the keyboard, print the returns, and return the exit status."""
    parser = Parser("play", description="Play a Melting Pot game beside a run's policies.")
    add = parser.add_argument
    add("run", help="a run's folder, or a substrate to play beside random players", metavar="RUN")
    add("--player", help="whose place you take", type=counting_from(0), default=0, metavar="N")
    add("--scenario", help="play beside this scenario's bots too", default=OWN, metavar="NAME")
    add("--bots", help="the folder of Melting Pot's assets, or `download`", metavar="DIR")
    parser.add_weights("--weights", "which of each policy's, or which kept checkpoint")
    add("--fps", help="env steps a second", type=counting_from(1), default=8, metavar="N")
    add("--seed", help="of the episode", type=counting_from(0), default=0, metavar="N")
    add("--set", help="change a key of env", action="append", default=[], metavar="KEY=VALUE")
    parser.add_code_flags()
    flags = parser.parse(arguments)
    # Imported late, so that --help and a mistyped flag are answered at once.
    from harness.evaluation.keyboard import load_match, play
    from harness.usercode import session

    settings = [Setting.parse(text) for text in flags.set]
    with session.opened(flags.trust_code, flags.accept_changes):
        match = load_match(
            flags.run, flags.scenario, flags.bots, flags.weights, flags.seed, settings
        )
        play(match, flags.player, flags.fps)
    return 0
