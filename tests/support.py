"""Specs, readers of run folders and a subprocess wrapper that several test modules share.

`conftest.py` imports this module, so torch and RLlib are imported only where they are used.
"""

import contextlib
import hashlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

import harness
from harness.spec import resolving, sources
from harness.spec.draft import Setting
from harness.store.run_folder import RunFolder

ROOT = Path(__file__).parents[1]

QUICK = {
    "name": "quick",
    "env": {"factory": "envs.probes:Identity"},
    "network": {"hidden": [32]},
    "algorithm": {"env_steps_per_update": 100, "minibatch_size": 50, "learning_rate": 0.005},
    "stop": {"env_steps": 300},
    "report": False,
    "python_path": [str(ROOT)],
}


def phases_of(data=QUICK, overrides=None):
    """Return the resolved phases of a spec."""
    settings = [Setting.of(key, value, "test") for key, value in (overrides or {}).items()]
    return resolving.resolve(sources.find(data), settings)


def spec_of(overrides=None):
    """Return `QUICK`, resolved."""
    return phases_of(QUICK, overrides)[0].spec


def plan_of(overrides=None):
    """Return the plan of a local run of `QUICK`."""
    from harness.planning.planner import make_plan

    return make_plan(phases_of(QUICK, overrides)[0], local=True)


def game(name, **args):
    """Return the override that plays one of `tests.games`."""
    return {"env": {"factory": f"tests.games:{name}", "args": args}}


def method_game(name, **args):
    """Return the override that plays one of `tests.method_games`."""
    return {"env": {"factory": f"tests.method_games:{name}", "args": args}}


def scored_game(name, **args):
    """Return the override that plays one of `tests.scored_games`."""
    return {"env": {"factory": f"tests.scored_games:{name}", "args": args}}


def lines(folder, name="metrics.jsonl"):
    """Return the records of one of a run's logs, which must be strict JSON."""
    text = (folder / name).read_text()
    return [json.loads(line, parse_constant=_refuse_constant) for line in text.splitlines()]


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def summary(folder):
    """Return a run's summary, which must be strict JSON."""
    return json.loads((folder / "summary.json").read_text(), parse_constant=_refuse_constant)


def tensorboard_points(folder, tag="env_steps"):
    """Return the (step, value) pairs of one of a run's TensorBoard curves."""
    files = sorted(folder.glob("events.out.tfevents.*"))
    events = [event for file in files for event in _events_in(file)]
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]


def _events_in(file):
    # TensorBoard's loader picks this reader only if it cannot import TensorFlow, which takes 9 s.
    reader = pywrap_tensorflow.PyRecordReader_New(str(file))
    with contextlib.suppress(errors.OutOfRangeError):
        while True:
            reader.GetNext()
            yield Event.FromString(reader.record())


def assert_curves_are_whole(folder, expected):
    """Check that a run logged one update at each of `expected` env steps, and each episode once."""
    assert [line["env_steps"] for line in lines(folder)] == list(expected)
    assert [step for step, _ in tensorboard_points(folder)] == list(expected)
    ends = [line["env_steps"] for line in lines(folder, "episodes.jsonl")]
    assert ends == sorted(set(ends))
    assert len(ends) == summary(folder)["episodes"]


def last_checkpoint(folder):
    """Return the training state in a run's newest checkpoint."""
    return RunFolder(folder).checkpoints.latest()[0].snapshot


def weights(folder, policy="shared", which="latest"):
    """Return a saved policy's arrays by name."""
    return RunFolder(folder).policy(policy).read_weights(which).arrays


def same_arrays(first, second):
    """Return whether two dicts hold equal arrays under the same keys."""
    return first.keys() == second.keys() and all((first[k] == second[k]).all() for k in first)


def fingerprint(folder):
    """Return the hash of each file under a folder, by relative path."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).digest() for path in files}


def score(policy_folder, factory, episodes=30, greedy=True, **args):
    """Return a saved policy's return per capita, in a game where all agents act on every step."""
    from envs.custom import make_env

    policy = harness.load_policy(policy_folder, seed=0)
    env = make_env(factory, args)
    total = 0.0
    for episode in range(episodes):
        policy.reset()
        observations, _ = env.reset(seed=episode)
        over = False
        while not over:
            observations, rewards, ended, cut, _ = env.step(policy.act(observations, greedy))
            total += sum(rewards.values()) / len(rewards)
            over = ended["__all__"] or cut["__all__"]
    return total / episodes


def wait_until(condition, seconds=240):
    """Call `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


@contextlib.contextmanager
def signals_not_ignored():
    """Give new processes the default handling of SIGINT and SIGHUP, however pytest was started.

    nohup ignores SIGHUP, and a shell ignores SIGINT in a background job. A child inherits an
    ignored signal but not a handler. So a handler that does nothing restores the child's default,
    and this process still survives the signal.
    """
    ignored = [n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    try:
        yield
    finally:
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)


class Command:
    """`python -m harness.NAME` in a process group of its own, as a terminal would start it.

    Without `--exp`, `train` runs `QUICK` into the folder `run`. Leaving the `with` block kills
    whatever the command has left running.
    """

    def __init__(self, folder, *flags, python=(sys.executable,), overrides=None, name="train"):
        (folder / "quick.yaml").write_text(yaml.safe_dump(QUICK))
        self.run = folder / "results" / "quick" / "run"
        self._output = folder / f"output-{time.monotonic_ns()}"
        self._family = set()
        if "--exp" not in flags and name == "train":
            flags = ("--exp", "quick.yaml", "--run-id", "run", *flags)
        sets = [f"--set={key}={json.dumps(value)}" for key, value in (overrides or {}).items()]
        with self._output.open("w") as output, signals_not_ignored():
            self.process = psutil.Popen(
                [*python, "-m", f"harness.{name}", *map(str, flags), *sets],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in [*self.family(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        """What the command has printed so far, on both streams."""
        return self._output.read_text()

    def family(self):
        """Return the living processes that the command has started."""
        with contextlib.suppress(psutil.Error):
            self._family |= set(self.process.children(recursive=True))
        return [process for process in self._family if title_of(process)]

    def titled(self, title):
        """Return the command's processes whose title starts with `title`, or one of several."""
        return [process for process in self.family() if title_of(process).startswith(title)]

    def until(self, condition):
        """Wait for `condition`, and fail if the command ends first."""

        def check():
            self.family()
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(check)

    def until_updates(self, count):
        """Wait until the run has logged `count` updates in all."""
        log = self.run / "metrics.jsonl"
        self.until(lambda: log.exists() and log.read_text().count("\n") >= count)

    def finish(self):
        """Return the exit status, and check that no process and no traceback is left behind."""

        def has_ended():
            self.family()  # A child can be found only while its parent lives.
            return self.process.poll() is not None

        wait_until(has_ended)
        wait_until(lambda: not self.family(), seconds=20)
        assert "Traceback" not in self.output, self.output
        return self.process.returncode


def title_of(process):
    """Return a process's command line, or "" if the process has ended."""
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()) if process.is_running() else ""
    return ""
