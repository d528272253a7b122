"""Runs the linters, mypy and the tests. Arguments that it does not know go to pytest."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = Path(sys.executable).parent
LINTERS = ["ruff check .", "ruff format --check .", "lint-imports --no-cache"]
# The workers take the tests in the order of tests/support/tiers.py. -r says why each is skipped.
PYTEST = "-m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder --durations 20 -r fEs"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="skip `learning` and `system` tests")
    flags, others = parser.parse_known_args()
    os.chdir(Path(__file__).resolve().parents[1])
    # Tests start hundreds of processes, and each would compile our source anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for program, *arguments in map(str.split, LINTERS):
        if status := subprocess.call([PROGRAMS / program, *arguments]):
            return status
    markers = "not learning and not system" if flags.quick else ""
    # With a cold cache mypy takes a minute on one core, so it runs beside the tests.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        with (
            subprocess.Popen([PROGRAMS / "mypy"], stdout=output, stderr=output) as mypy,
            subprocess.Popen([sys.executable, *PYTEST.split(), "-m", markers, *others]) as tests,
        ):
            try:
                tests.wait()
            except KeyboardInterrupt:
                tests.wait()  # It got the signal too, and ends what it started.
                return 130
        output.seek(0)
        sys.stdout.writelines(f"mypy: {line}" for line in output)
    return tests.returncode or mypy.returncode


if __name__ == "__main__":
    sys.exit(main())
