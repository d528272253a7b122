"""The networks that Unity's own trainer is asked for, and the inputs that both sides are given."""

from dataclasses import dataclass, field

import numpy as np

STEPS = 1200
ROWS = 7


@dataclass(frozen=True)
class Case:
    """A behaviour. Images are height × width × channels, and `goals` are sensors' indices."""

    shapes: list
    continuous: int = 0
    branches: tuple = ()
    network: dict = field(default_factory=dict)
    trainer: str = "ppo"
    shared_critic: bool = False
    goals: tuple = ()
    behaviour: str = "Agent"

    def block(self):
        """Return its block of an ML-Agents file."""
        hyperparameters = {"shared_critic": True} if self.shared_critic else {}
        return {
            "trainer_type": self.trainer,
            "hyperparameters": hyperparameters,
            "network_settings": {"hidden_units": 24, **self.network},
        }


NORMALISED = {"normalize": True}
MEMORY = {"memory": {"memory_size": 12, "sequence_length": 4}}
IMAGES = ["simple", "nature_cnn", "match3", "resnet", "fully_connected"]
CASES = {
    # These two have the spaces of stand-in players.
    "recall": Case([(1,), (4,)], 1, (3, 2), NORMALISED | MEMORY, behaviour="Recall"),
    "relay": Case([(24, 5), (2,)], 0, (4,), NORMALISED, "poca", behaviour="Relay"),
    **{
        kind: Case([(3,), (40, 36, 3)], 0, (3, 2), NORMALISED | {"vis_encode_type": kind})
        for kind in IMAGES
    },
    "buffers": Case([(5, 3), (4, 2)], 2, network={"num_layers": 1}),
    "goal": Case([(24, 20, 1), (2,), (5,)], 0, (5,), {"num_layers": 3}, goals=(1,)),
    "shared": Case([(6,)], 2, network=MEMORY, shared_critic=True),
    "sac": Case([(3,), (2,)], 2, network=NORMALISED, trainer="sac"),
    "sac-hybrid": Case([(5,), (20, 20, 3)], 1, (3, 2), trainer="sac"),
    "poca": Case([(4,)], 2, (3, 2), trainer="poca"),
}


def observations_for(case, seed=0):
    """Return an array [ROWS, ...] for each sensor. A buffer's last rows are padding."""
    rng = np.random.default_rng(seed)
    arrays = [rng.random((ROWS, *shape), np.float32) for shape in case.shapes]
    for array in (each for each in arrays if each.ndim == 3):
        array[np.arange(array.shape[1]) > np.arange(ROWS)[:, None]] = 0
    return arrays


def team_batch():
    """Return an episode of three teammates of the case `poca`, with six decisions each.

    That is observations [3, 7, 4], discrete and continuous actions [3, 6, 2], and rewards [6].
    """
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, (3, 7, 4)).astype(np.float32)
    continuous = rng.uniform(-1, 1, (3, 6, 2)).astype(np.float32)
    return seen, rng.integers([3, 2], size=(3, 6, 2)), continuous, rng.random(6, np.float32)
