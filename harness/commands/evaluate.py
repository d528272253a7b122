"""The `evaluate` command."""

import argparse
import contextlib
import itertools
import json
import sys
from typing import TYPE_CHECKING, Any

from harness.commands.flags import SWITCH, Parser, counting_from
from harness.console.signals import Interrupted, Interrupts
from harness.errors import HarnessError, InputError, StopRequestedError
from harness.spec.blocks.reporting import MAX_LENGTH, PROTOCOL_EPISODES
from harness.spec.draft import Setting

if TYPE_CHECKING:
    from harness.evaluation.request import Request


def main(arguments: list[str], interrupts: Interrupts) -> int:
    """Evaluate, print the scores, and return the exit status."""
    flags = parse_flags(arguments)
    # Imported late, so that --help and a mistyped flag are answered at once.
    from harness.console.display import Display
    from harness.evaluation.evaluate import evaluate, send_to_wandb
    from harness.evaluation.result_text import describe, describe_files
    from harness.usercode import session

    error = None
    with (
        session.opened(flags.trust_code, flags.accept_changes),
        contextlib.redirect_stdout(sys.stderr if flags.json else sys.stdout),
        Display() as display,
    ):
        request = _request(flags)
        evaluations = request.evaluations(display.warn)
        try:
            evaluate(evaluations, flags.num_workers, flags.address, display, interrupts)
        except StopRequestedError:
            pass
        except Interrupted as interrupt:
            interrupts.number = interrupt.number
        except InputError:
            raise
        except HarnessError as failure:  # What was completed is shown first.
            error = failure
        if flags.wandb and not interrupts.number:
            send_to_wandb(evaluations, display)
        stored = [evaluation for evaluation in evaluations if evaluation.has_played]
        lines = itertools.chain(describe(evaluations), describe_files(stored))
        if request.suites:
            from harness.evaluation import suites  # It imports Matplotlib.

            is_table = not flags.scenario and evaluations[0].sides[0].checkpoint is None
            shown = suites.describe(request.suites, evaluations) if is_table else lines
            lines = itertools.chain(shown, suites.store_tables(request.suites))
        for line in lines:
            display.say(line)
        if interrupts.number:
            display.alert("Interrupted. Only what is listed above was completed and stored.")
    if flags.json:
        print(json.dumps([entry for each in evaluations for entry in each.entries], indent=2))
    if interrupts.number:
        return 128 + interrupts.number
    if error:
        raise error
    if not stored:
        raise InputError("Nothing could be played. The reasons are above.")
    return 0


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    """Return the flags of `evaluate`."""
    parser = Parser(
        "evaluate", description="Score saved policies, and store the results with them."
    )

    def add(name: str, help: str, **options: Any) -> None:
        parser.add_argument(f"--{name}", help=help, **options)

    several: dict[str, Any] = {"action": "append", "default": []}
    count: dict[str, Any] = {"type": counting_from(1), "metavar": "N"}
    parser.add_argument(
        "runs", nargs="+", help="a run, seeds, a sweep, a suite, or `random`", metavar="RUN"
    )
    add("scenario", "a name, a pattern, `all`, or `own` (the default)", metavar="NAME", **several)
    add("episodes", "for each scenario (default: %(default)s)", default=PROTOCOL_EPISODES, **count)
    parser.add_weights("--weights", "which of each policy's, or which kept checkpoints")
    add("greedy", "take the likeliest actions", **SWITCH)
    add("seed", "of the episodes", type=counting_from(0), default=0, metavar="N")
    add("video", "record each scenario's first episode", **SWITCH)
    add("trajectories", "store every decision, with its reward and position", **SWITCH)
    add("observations", "the same, and what each agent saw", **SWITCH)
    add("cross-play", "play the runs with each other", **SWITCH)
    partners = "a run, a folder of runs, `random`, `idle`, a bot or a module:Class"
    add("with", f"play line-ups with {partners}", dest="partner", metavar="WHO")
    parser.add_weights("--with-weights", "those of the runs that --with names", None)
    players: dict[str, Any] = {"type": counting_from(0), "metavar": "K"}
    add("players", "the run's slots in a line-up (default: each number)", **players, **several)
    add("baselines", "DeepMind's table, or `download`", metavar="FILE")
    add("bots", "the folder of Melting Pot's assets, or `download`", metavar="DIR")
    add("json", "print a list with an entry for each scenario", **SWITCH)
    add("max-length", "cut an episode off after so many env steps", default=MAX_LENGTH, **count)
    add("set", "change a key of env, faults or python_path", metavar="KEY=VALUE", **several)
    add("env", "another Unity build", metavar="PATH")
    add("num-workers", "processes that play; 0 is this one", type=counting_from(0), metavar="N")
    add("local", "the same as --num-workers 0", dest="num_workers", action="store_const", const=0)
    add("num-gpus", "1 plays on this machine's GPU", type=int, choices=(0, 1), default=0)
    add("address", "play on the Ray cluster that this machine is in", metavar="auto|HOST:PORT")
    add("wandb", "add the scores and videos to the run in W&B", **SWITCH)
    add("exp", "the game of `random`, if no scenario names it", metavar="NAME|FILE")
    homeless = "`random`, and a run that is read-only,"
    add("results-dir", f"where {homeless} have their results (default: results)", metavar="DIR")
    parser.add_code_flags()
    flags = parser.parse(arguments)
    if flags.address and flags.num_gpus:
        raise InputError("--num-gpus plays on this machine. Leave it out, or --address.")
    if flags.address and flags.num_workers == 0:
        raise InputError("--address needs workers. Leave out --local or --num-workers 0.")
    return flags


def _request(flags: argparse.Namespace) -> "Request":
    from harness.evaluation.records import Rules
    from harness.evaluation.request import Request

    settings = [Setting.parse(text) for text in flags.set]
    if flags.env is not None:
        settings.append(Setting(("env", "path"), flags.env, "--env"))
    given = vars(flags) | {"scenarios": flags.scenario, "experiment": flags.exp}
    given |= {"settings": settings, "trajectories": flags.trajectories or flags.observations}
    given["rules"] = Rules(**{name: given[name] for name in Rules.__annotations__})
    return Request(**{name: given[name] for name in Request.__annotations__})
