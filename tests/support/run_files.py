"""Readers and checks of the files in a run folder."""

import contextlib
import hashlib
import json

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

import harness
from harness.store.evaluations import evaluations_in
from harness.store.run_folder import RunFolder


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


def stored_episodes(run):
    """Return the episodes of a run's latest evaluation."""
    return lines(evaluations_in(run)[-1].folder, "episodes.jsonl")
