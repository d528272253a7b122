import contextlib
import os
import shutil
import sys

import pytest
import yaml

from tests.support import QUICK

# Each module leaves a file named after it in the folder `ran` when it is imported.
MARK = "import os, pathlib\npathlib.Path(os.environ['RAN'], __name__).touch()\n"
MODULES = {
    "own_game": """
from pathlib import Path

import own_pay
from envs.probes import Identity

LAYOUT = Path(__file__).with_name("layout.txt").read_text()


class Game(Identity):
    def __init__(self, **unused):
        super().__init__()

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, own_pay.PAY * len(LAYOUT.split())), *rest
""",
    "own_pay": "PAY = 1.0\n",
    "own_encoder": """
from torch import nn


class Flat(nn.Module):
    def __init__(self, *given, **named):
        super().__init__()
        self.layer = nn.LazyLinear(8)

    def forward(self, observations):
        return self.layer(next(iter(observations.values())).flatten(1).float())
""",
    "own_method": """
from harness.methods import Ppo


class Mine(Ppo):
    class Settings(Ppo.Settings):
        beta: float = 0.5
""",
    "own_callback": """
from ray.rllib.callbacks.callbacks import RLlibCallback


class Watch(RLlibCallback):
    def on_train_result(self, **unused):
        pass
""",
    "unused": "",
}


class Lab:
    """A user's project folder and record of trust, with runs that someone else may have made."""

    def __init__(self, root, cli, monkeypatch):
        self.root, self._cli, self._monkeypatch = root, cli, monkeypatch
        self.project = root / "my project"
        self._ran = root / "ran"
        self._path = list(sys.path)
        for folder in (self.project, self._ran):
            folder.mkdir()
        monkeypatch.setenv("RAN", str(self._ran))
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        for name, text in MODULES.items():
            self.write(name, text)
        (self.project / "layout.txt").write_text("#\n")
        self.become("me")

    def become(self, user):
        """Go on with another user's record of trust, or another machine's."""
        self._monkeypatch.setenv("HARNESS_TRUST_DIR", str(self.root / f"trust-{user}"))

    def write(self, module, text, folder=None):
        """Write a module that leaves its mark."""
        ((folder or self.project) / f"{module}.py").write_text(MARK + text)

    def __call__(self, *command):
        """Run a command as a new process would, and return its status and all that it printed."""
        self.forget()
        status, out, err = self._cli(*command)
        return status, out + err

    def ok(self, *command):
        """Run a command that must succeed, and return what it printed."""
        status, text = self(*command)
        assert status == 0, text
        return text

    def train(self, run_id="run", *flags, **keys):
        """Train a tiny spec with these keys from the project, and return the run's folder."""
        spec = {**QUICK, "python_path": [], "stop": {"env_steps": 100}, **keys}
        (self.project / "spec.yml").write_text(yaml.safe_dump(spec))
        self.said = self.ok(
            "train", "--exp", self.project / "spec.yml", "--local", "--run-id", run_id, *flags
        )
        return self.root / "results" / "quick" / run_id

    def receive(self, *flags, **keys):
        """Return a run that someone else has trained and sent, without their project."""
        self.become("sender")
        run = shutil.move(self.train("sent", *flags, **keys), self.root / "received")
        shutil.rmtree(self.project)
        self.become("me")
        self.forget()
        return run

    @property
    def ran(self):
        """The modules that have been imported since the last command began."""
        return set(os.listdir(self._ran))  # noqa: PTH208

    def forget(self):
        """Leave this process as if it had imported nothing of the project's."""
        sys.path[:] = self._path
        for name in [*MODULES, *self.ran]:
            sys.modules.pop(name, None)
            with contextlib.suppress(FileNotFoundError):
                (self._ran / name).unlink()


@pytest.fixture
def lab(tmp_path, cli, monkeypatch):
    lab = Lab(tmp_path, cli, monkeypatch)
    yield lab
    lab.forget()
