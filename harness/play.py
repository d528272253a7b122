"""`python -m harness.play`"""

from harness.commands import run_command

if __name__ == "__main__":
    run_command("play")
