"""What several test modules share."""

import contextlib
import hashlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

import harness
from envs.custom import make_env
from harness.planning.planner import make_plan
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
    settings = [Setting.of(key, value, "test") for key, value in (overrides or {}).items()]
    return resolving.resolve(sources.find(data), settings)


def spec_of(overrides=None):
    return phases_of(QUICK, overrides)[0].spec


def plan_of(overrides=None):
    return make_plan(phases_of(QUICK, overrides)[0], local=True)


def game(name, **args):
    """The override that plays one of `tests.games`."""
    return {"env": {"factory": f"tests.games:{name}", "args": args}}


def method_game(name, **args):
    return {"env": {"factory": f"tests.method_games:{name}", "args": args}}


def scored_game(name, **args):
    return {"env": {"factory": f"tests.scored_games:{name}", "args": args}}


def lines(folder, name="metrics.jsonl"):
    text = (folder / name).read_text()
    return [json.loads(line, parse_constant=_refuse_constant) for line in text.splitlines()]


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def summary(folder):
    return json.loads((folder / "summary.json").read_text(), parse_constant=_refuse_constant)


def tensorboard_points(folder, tag="env_steps"):
    files = sorted(folder.glob("events.out.tfevents.*"))
    events = [Event.FromString(r) for file in files for r in RawEventFileLoader(str(file)).Load()]
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]


def assert_curves_are_whole(folder, expected):
    assert [line["env_steps"] for line in lines(folder)] == list(expected)
    assert [step for step, _ in tensorboard_points(folder)] == list(expected)
    ends = [line["env_steps"] for line in lines(folder, "episodes.jsonl")]
    assert ends == sorted(set(ends))
    assert len(ends) == summary(folder)["episodes"]


def last_checkpoint(folder):
    return RunFolder(folder).checkpoints.latest()[0].snapshot


def weights(folder, policy="shared", which="latest"):
    return RunFolder(folder).policy(policy).read_weights(which).arrays


def same_arrays(first, second):
    return first.keys() == second.keys() and all((first[k] == second[k]).all() for k in first)


def fingerprint(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).digest() for path in files}


def score(policy_folder, factory, episodes=30, greedy=True, **args):
    """The saved policy's return per capita, in a game in which all agents act on every step."""
    policy, env, total = harness.load_policy(policy_folder, seed=0), make_env(factory, args), 0.0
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
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


class Command:
    """`python -m harness.NAME` in a process group of its own, as a terminal would start it."""

    def __init__(self, folder, *flags, python=(sys.executable,), overrides=None, name="train"):
        (folder / "quick.yaml").write_text(yaml.safe_dump(QUICK))
        self.run = folder / "results" / "quick" / "run"
        self._output = folder / f"output-{time.monotonic_ns()}"
        self._family = set()
        if "--exp" not in flags and name == "train":
            flags = ("--exp", "quick.yaml", "--run-id", "run", *flags)
        sets = [f"--set={key}={json.dumps(value)}" for key, value in (overrides or {}).items()]
        with self._output.open("w") as output:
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
        return self._output.read_text()

    def family(self):
        """The living processes that the command has started."""
        with contextlib.suppress(psutil.Error):
            self._family |= set(self.process.children(recursive=True))
        return [process for process in self._family if title_of(process)]

    def titled(self, title):
        return [process for process in self.family() if title_of(process).startswith(title)]

    def until(self, condition):
        def check():
            self.family()
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(check)

    def until_updates(self, count):
        log = self.run / "metrics.jsonl"
        self.until(lambda: log.exists() and log.read_text().count("\n") >= count)

    def finish(self):
        """Waits for the exit status, and checks that the command left in good order."""
        wait_until(lambda: self.family() is None or self.process.poll() is not None)
        wait_until(lambda: not self.family(), seconds=20)
        assert "Traceback" not in self.output, self.output
        return self.process.returncode


def title_of(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()) if process.is_running() else ""
    return ""
