"""The actions that a saved policy and its export take on observations that never change."""

import numpy as np
import onnxruntime

import harness
from tests.golden.outcome import read_json

STEPS = 12


def fixed_observations(description):
    """Yield the same observations every time: for each step, a batch of two for each part."""
    random = np.random.RandomState(0)  # Its numbers are frozen across NumPy's versions.
    for _ in range(STEPS):
        batches = {}
        for part in description["observations"]:
            shape = (2, *part["shape"])
            if part["kind"] == "pixels":
                batch = random.randint(256, size=shape) * (random.rand(*shape) < random.rand())
            elif part["kind"] == "mask":
                batch = np.arange(shape[1]) != random.randint(shape[1], size=(2, 1))
            else:
                batch = random.uniform(-3, 3, shape) * (part["kind"] == "numbers")
            batches["/".join(part["path"])] = batch.astype(part["dtype"])
        yield batches


def greedy_actions(folder):
    """Return the saved policy's actions, as [step, agent, number], for the fixed observations."""
    description = read_json(folder / "policy.json")
    policy = harness.load_policy(folder, trust_code=True)
    agents = [*description["agents"], "a", "b"][:2]
    steps = []
    for batches in fixed_observations(description):
        seen = [{key: batch[row] for key, batch in batches.items()} for row in (0, 1)]
        observations = {
            agent: parts.get("", parts) for agent, parts in zip(agents, seen, strict=True)
        }
        actions = policy.act(observations, greedy=True).values()
        steps.append([np.hstack([*a.values()] if isinstance(a, dict) else [a]) for a in actions])
    return np.array(steps, float)


def exported_actions(model, description):
    """Return what `greedy_actions` does, from an ONNX file with the documented inputs."""
    session = onnxruntime.InferenceSession(model)
    shapes = {each.name: each.shape[1:] for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    carried = {"memory": "next_memory", "previous_action": "greedy_next_previous_action"}
    state = {key: np.zeros((2, *shapes[key]), np.float32) for key in carried if key in shapes}
    if "previous_action" in state:
        choices = sum(len(part["sizes"]) for part in description["actions"])
        state["previous_action"][:, :choices] = -1
    steps = []
    for batches in fixed_observations(description):
        if description.get("is_for_unity"):
            inputs = {"obs_0": batches["obs_0"], "action_masks": batches["action_mask"]}
            wanted = ["deterministic_discrete_actions"]
        else:
            inputs = {f"observation/{key}".rstrip("/"): batch for key, batch in batches.items()}
            inputs |= state | {"agent_index": np.arange(2)}
            wanted = ["/".join(["greedy_action", *part["path"]]) for part in description["actions"]]
        found = session.run(None, {key: inputs[key] for key in shapes})
        outputs = dict(zip(names, found, strict=True))
        state = {key: outputs[carried[key]] for key in state}
        steps.append(np.hstack([outputs[key].reshape(2, -1) for key in wanted]))
    return np.array(steps, float)
