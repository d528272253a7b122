"""RLlib's env runner, as a shell around a `Collector`."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
import torch
from ray.rllib.env.env_runner import EnvRunner

from envs.errors import EnvSetupError
from envs.references import extend_search_path
from harness.data.context import Contexts
from harness.data.messages import Rollout
from harness.data.plan import Plan
from harness.errors import RunError, StopRequestedError
from harness.policy.network import PolicyNetwork, load_arrays
from harness.rollout.collector import Collector, seed_runner
from harness.rollout.device.collector import DeviceCollector
from harness.training.faults import Loss
from harness.training.rllib.rl_module import module_of, no_policies
from harness.training.rllib.user_callbacks import UserHooks
from harness.training.runners import Handout, Origin, Progress


class ArrayEnvRunner(EnvRunner):
    """A `Runner`, which users' callbacks receive as `env_runner`.

    It adds RLlib's `module`, `metrics` and callbacks to a `Collector`, which does the playing.
    """

    def __init__(
        self,
        *,
        config: Any,
        worker_index: int,
        networks: Mapping[str, PolicyNetwork] | None = None,
        **kwargs: Any,
    ) -> None:
        """It acts with its learner's `networks`, or without them with copies of its own."""
        super().__init__(config=config, worker_index=worker_index, **kwargs)
        self._plan: Plan = config.plan
        extend_search_path(self._plan.search_path)
        self.module = no_policies().build()
        self.must_stop: Callable[[], bool] = lambda: False
        self._shared = networks
        self._loaded_version: int | None = None
        self._collector: Collector | DeviceCollector | None = None

    def start(self, handout: Handout, origin: Origin) -> Progress:
        """Do `Runner.start`."""
        plan, index = self._plan, self.worker_index
        seed = seed_runner(plan, index, (handout.orders.version, origin.restarts), origin.saved)
        self._contexts = Contexts(origin.user_state, seed)
        self._hooks = UserHooks(self._contexts, plan, self)
        self._collector = self._make_collector(seed, origin.saved)
        self._take_policies(handout)
        return self._progress()

    def play(self, handout: Handout, env_steps: int | None, seconds: float) -> Progress:
        """Do `Runner.play`."""
        collector, began = self._started(), time.monotonic()
        torch.set_num_threads(1)
        self._take_policies(handout)
        loading = time.monotonic() - began

        def should_pause() -> bool:
            if self.must_stop():
                raise StopRequestedError
            return time.monotonic() - began > seconds

        rollout = None
        if env_steps is None:
            is_done = collector.connect(handout.orders, should_pause)
        else:
            rollout = collector.collect(handout.orders, env_steps, should_pause)
            is_done = rollout is not None
        if rollout is not None:
            rollout.seconds["transfer"] = rollout.seconds.get("transfer", 0.0) + loading
            metrics = self._hooks.on_sample_end(rollout)
            user_state = {str(self.worker_index): self._contexts.states()}
            rollout = dataclasses.replace(rollout, metrics=metrics, user_state=user_state)
        return self._progress(is_done, rollout)

    def play_and_save(
        self, handout: Handout, env_steps: int | None, seconds: float
    ) -> tuple[Progress, dict[str, Any] | None, float]:
        """Return `play`, the games after any rollout, and the seconds that `play` took."""
        began = time.monotonic()
        progress = self.play(handout, env_steps, seconds)
        took = time.monotonic() - began
        return progress, self.save() if progress.rollout else None, took

    def save(self) -> dict[str, Any] | None:
        """Do `Runner.save`. Games that run ahead of the learner cannot be gone on with."""
        return None if self._plan.spec.algorithm.max_lag else self._started().save()

    def build_ahead(self) -> float:
        """Return `Collector.build_ahead`."""
        return self._started().build_ahead()

    def stop(self) -> None:
        """End the games, if the runner has been started."""
        if self._collector is not None:
            self._collector.close()

    def sample(self, **kwargs: Any) -> Any:
        """Refuse RLlib's own way of sampling, which has no weights and no lesson to play with."""
        raise TypeError("This runner plays only for its worker. Use on_sample_end to see that.")

    def get_spaces(self) -> dict[str, Any]:
        """Return no spaces: each policy's description has them."""
        return {}

    def assert_healthy(self) -> None:
        """Raise unless the runner has been started."""
        self._started()

    def _make_collector(
        self, seed: int, saved: dict[str, Any] | None
    ) -> Collector | DeviceCollector:
        """Return the one that is planned, or one on the CPU if the card turns out to be unfit."""
        plan, index, contexts, notes = self._plan, self.worker_index, self._contexts, []
        if plan.path.device_games:
            assert self._shared
            device = next(next(iter(self._shared.values())).parameters()).device
            try:
                return DeviceCollector(plan, index, seed, device, contexts, saved)
            except EnvSetupError as error:
                if plan.spec.env.wanted_device != "auto":
                    raise RunError(f"env.device: {error}") from None
                saved, notes = None, [f"The games play on the CPU, in new episodes. {error}"]
        listeners_for = self._hooks.listeners_for
        collector = Collector(plan, index, seed, listeners_for, contexts, self.must_stop, saved)
        collector.notes += notes
        return collector

    def _started(self) -> Collector | DeviceCollector:
        assert self._collector is not None, "The runner has not been started."
        return self._collector

    def _take_policies(self, handout: Handout) -> None:
        """Add the policies that are new, and load the weights into any copies."""
        for name, description in handout.descriptions.items():
            if name not in self.module:
                if self._shared is None:
                    network = PolicyNetwork(description).to(self._plan.path.acting_device).eval()
                else:
                    network = self._shared[name]
                self.module.add_module(name, module_of(network))
                self._started().add_policy(name, network)
                self._loaded_version = None
        if self._loaded_version != handout.orders.version:
            self._loaded_version = handout.orders.version
            for name, weights in handout.weights.items():
                load_arrays(self.module[name].network, weights)

    def _progress(self, is_done: bool = False, rollout: Rollout | None = None) -> Progress:
        """Return these with all that the collector has had to say since the last call."""
        collector = self._started()
        faults = [self._loss(each.cause, each.dropped_episodes) for each in collector.faults]
        notes, missing = list(collector.notes), dict(collector.missing_policies)
        collector.faults.clear()
        collector.notes.clear()
        collector.missing_policies.clear()
        node = ray.get_runtime_context().get_node_id() if self._plan.on_cluster else None
        return Progress(is_done, rollout, faults, notes, missing, node)

    def _loss(self, report: str, dropped_episodes: int) -> Loss:
        cause, _, log = report.partition("\n")
        where = "" if log else f" in runner {self.worker_index}"  # A log says which game it was.
        return Loss(cause.removesuffix(".") + where, dropped_episodes, log)
