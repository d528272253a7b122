"""Times a report and a resume of `clean_up`, with its own logs and with those of 100M env steps.

The long logs are the run's own, with every record repeated. Run nothing else meanwhile.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OUT = Path(__file__).resolve().parents[2] / "results/reference/long_logs.json"
TRAINED, IMAGINED = 100_000, 100_000_000


def seconds(*arguments: object) -> float:
    """Return the time that a `harness` command takes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "harness", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return round(time.perf_counter() - start, 1)


def lengthen(run: Path) -> None:
    """Repeat the records of a run's logs. Each repeat keeps the order of the env steps."""
    repeats = IMAGINED // TRAINED
    for log in run.glob("*.jsonl"):
        log.write_text("".join(line * repeats for line in log.read_text().splitlines(True)))
    for events in run.glob("events.out.tfevents.*"):
        events.write_bytes(events.read_bytes() * repeats)


def measure(run: Path, budget: int) -> dict[str, float]:
    """Return the size of a run's logs, and the times of its report and of a short resume."""
    logs = [*run.glob("*.jsonl"), *run.glob("events.out.tfevents.*")]
    extension = ["--set", f"stop.env_steps={budget}"]
    return {
        "log_megabytes": round(sum(log.stat().st_size for log in logs) / 1e6, 1),
        "report_seconds": seconds("report", run),
        "report_kilobytes": round((run / "report.html").stat().st_size / 1e3),
        "resume_seconds": seconds("train", "--resume", run, "--local", *extension),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = ["--set", f"stop.env_steps={TRAINED}", "--set", "report=false", "--local"]
        seconds("train", "--exp", "clean_up", "--results-dir", folder, "--run-id", "a", *settings)
        run = Path(folder, "clean_up", "a")
        record = {"own_logs": measure(run, TRAINED + 3000)}
        lengthen(run)
        record["long_logs"] = measure(run, TRAINED + 6000)
    OUT.write_text(json.dumps(record, indent=1) + "\n")
    print(OUT.read_text())


if __name__ == "__main__":
    main()
