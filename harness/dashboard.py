"""`python -m harness.dashboard`"""

from harness.commands import run_command

if __name__ == "__main__":
    run_command("dashboard")
