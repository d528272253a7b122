"""The smallest spec that trains, and the overrides that make it play another game."""

from pathlib import Path

from harness.spec import resolving, sources
from harness.spec.draft import Setting

ROOT = Path(__file__).parents[2]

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
