"""What a user's shaping function or callback gets as `context`, and how such code is called."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from envs.references import resolve
from envs.seeding import derive_seed
from harness.data.user_state import decode_state, encode_state
from harness.spec.model import Spec
from harness.spec.variables import with_values

CONTEXT = "context"
# Stands for the trainer among the runners' numbers, in `RunStateData["user_state"]`.
TRAINER = "trainer"


class Context:
    """One process's link between a piece of the user's code and the run."""

    def __init__(self, contexts: "Contexts", state: dict[Any, Any], seed: int) -> None:
        self._contexts = contexts
        # Whatever is in it is saved with each checkpoint, and is there again after a resume.
        self.state = state
        self.rng = np.random.default_rng(seed)

    @property
    def env_steps(self) -> int:
        """The run's env steps after its last update."""
        return self._contexts.env_steps

    def log(self, name: str, value: float) -> None:
        """Report a number. The update's mean of these goes into the metrics, under `custom`."""
        self._contexts.logged.setdefault(name, []).append(float(value))


class Contexts:
    """The contexts of one runner, or of the trainer."""

    def __init__(self, saved: Mapping[str, str] | None = None, seed: int = 0) -> None:
        """`saved` is an earlier result of `states`."""
        self._saved = dict(saved or {})
        self._seed = seed
        self._saved_generators: dict[str, Any] = {}
        self._contexts: dict[str, Context] = {}
        self.env_steps = 0
        self.logged: dict[str, list[float]] = {}

    def bind(self, reference: str, args: Mapping[str, Any], owner: str = "") -> Callable[..., Any]:
        """Return the user's function or class with its `args`, and its context if it takes one.

        Code that has the same `owner`, by default the reference, shares a context.
        """
        found, args = resolve(reference), with_values(args)
        if not takes_context(found):
            return functools.partial(found, **args)
        owner = owner or reference
        if owner not in self._contexts:
            state = decode_state(self._saved[owner]) if owner in self._saved else {}
            self._contexts[owner] = Context(self, state, derive_seed(self._seed, owner))
            if owner in self._saved_generators:
                self._contexts[owner].rng.bit_generator.state = self._saved_generators[owner]
        return functools.partial(found, **args, context=self._contexts[owner])

    def make_callbacks(self, spec: Spec) -> list[Any]:
        """Return a new instance of each class in the spec's `callbacks`."""
        names = [callback.name for callback in spec.callbacks]
        return [
            self.bind(each.name, each.args, f"{each.name} {names[:index].count(each.name) + 1}")()
            for index, each in enumerate(spec.callbacks)
        ]

    def states(self) -> dict[str, str]:
        """Return each context's state as text, by its owner."""
        contexts = self._contexts.items()
        return self._saved | {owner: encode_state(each.state, owner) for owner, each in contexts}

    def load(self, saved: Mapping[str, str]) -> None:
        """Replace the contents of the contexts' states by those of a result of `states`."""
        for owner in self._contexts.keys() & saved.keys():
            self._contexts[owner].state.clear()
            self._contexts[owner].state.update(decode_state(saved[owner]))

    def generators(self) -> dict[str, Any]:
        """Return the state of each context's generator, by its owner."""
        own = {owner: each.rng.bit_generator.state for owner, each in self._contexts.items()}
        return self._saved_generators | own

    def restore_generators(self, saved: Mapping[str, Any]) -> None:
        """Put the generators back to a result of `generators`."""
        self._saved_generators = dict(saved)
        for owner in self._contexts.keys() & saved.keys():
            self._contexts[owner].rng.bit_generator.state = saved[owner]

    def take_means(self) -> dict[str, float]:
        """Return the mean of what has been logged under each name, and start afresh."""
        logged, self.logged = self.logged, {}
        return {name: float(np.mean(values)) for name, values in logged.items()}


def takes_context(code: Callable[..., Any]) -> bool:
    """Return whether a function or a constructor has a parameter named `context`."""
    with contextlib.suppress(TypeError, ValueError):
        return CONTEXT in inspect.signature(code).parameters
    return False
