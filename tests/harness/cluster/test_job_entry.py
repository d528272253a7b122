import importlib.util
import re
import sys

from harness.commands import job_entry
from tests.support import ROOT

TRAINING = ("learning", "metrics", "policy", "runs", "spec", "store")
# A node that runs a job has Ray, and so these.
PRESENT = {"envs", "harness", "ray", "numpy", "google"}


def test_a_job_names_each_missing_library_that_training_imports(monkeypatch):
    sources = [path for part in TRAINING for path in (ROOT / "harness" / part).rglob("*.py")]
    statement = re.compile(r"^(?:import|from) (\w+)", re.MULTILINE)
    imported = {name for path in sources for name in statement.findall(path.read_text())}
    for missing in {*imported, "onnxruntime"} - PRESENT - sys.stdlib_module_names:
        monkeypatch.setattr(importlib.util, "find_spec", missing.__ne__)
        assert "lacks" in job_entry.problem((3, 11)), missing
