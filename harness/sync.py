"""`python -m harness.sync`"""

from harness.commands import run_command

if __name__ == "__main__":
    run_command("sync")
