"""Plays a batch at random for a moment, and explains how it breaks its contract."""

import copy
import dataclasses
import time

from envs.batches.arrays import row_of, stacked
from envs.batches.batch import Batch
from envs.contract import checked_state_space
from envs.description import EnvDescription
from envs.errors import EnvSetupError, describe_exception
from envs.masks import allowed_sample
from envs.step_checks import BreachError
from envs.watchdog import HangError, watching

_MAX_STEPS = 200
_MAX_SECONDS = 2.0


def check_batch(
    batch: Batch, with_global_state: bool = False, hang_timeout: float | None = None
) -> EnvDescription:
    """Play until a game ends, and return the description. Raise `EnvSetupError` at a breach."""
    state_space = checked_state_space(batch) if with_global_state else None
    action_spaces = copy.deepcopy(batch.action_spaces)
    for player, space in enumerate(action_spaces):
        space.seed(player)
    length, has_ended, deadline = 0, False, time.monotonic() + _MAX_SECONDS
    try:
        with watching(hang_timeout):
            observations = batch.reset(0)
        while not has_ended and length < _MAX_STEPS and time.monotonic() < deadline:
            length += 1
            actions = []
            for space, seen, own in zip(
                action_spaces, batch.observation_spaces, observations, strict=True
            ):
                rows = [allowed_sample(space, row_of(seen, own, n)) for n in range(batch.games)]
                actions.append(stacked(space, rows, "the action"))
            with watching(hang_timeout):
                step = batch.step(actions)
                for are_final in (False, True) if state_space else ():
                    batch.states(are_final)
            observations, has_ended = step.observations, (step.terminated | step.truncated).any()
    except (Exception, HangError) as error:
        call = f"step {length}" if length else "reset(seed=0)"
        problem = f"{call} raised {describe_exception(error)}."
        if isinstance(error, BreachError):
            problem = f"in {call}, {error.ending}"
        elif isinstance(error, HangError):
            problem = f"{call} {error}. If it is only slow, raise that."
        sizes = f"games={batch.games} and players={len(action_spaces)}"
        raise EnvSetupError(f"The batch with {sizes} is broken: {problem}") from error
    return dataclasses.replace(
        batch.description,
        episode_length=max(batch.description.episode_length, length),
        global_state_shape=None if state_space is None else state_space.shape,
        is_batch=True,
    )
