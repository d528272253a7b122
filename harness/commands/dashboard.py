"""The `dashboard` command."""

import os

from harness.commands.flags import Parser
from harness.console.signals import Interrupts


def main(arguments: list[str], interrupts: Interrupts) -> int:
    """Create the workspace, print its address, and return the exit status."""
    parser = Parser("dashboard", description="Create a ready-made workspace in a W&B project.")
    parser.add_argument("--project", default=os.environ.get("WANDB_PROJECT") or "marl-harness")
    parser.add_argument("--entity", default=os.environ.get("WANDB_ENTITY"), help="default: yours")
    parser.add_argument("--name", default="marl-harness", help="of the saved view")
    flags = parser.parse(arguments)
    from harness.tracking.dashboard import create_dashboard

    print(create_dashboard(flags.entity, flags.project, flags.name))
    return 0
