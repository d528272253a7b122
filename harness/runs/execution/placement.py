"""Getting a trial its cores and GPUs. Left alone, Tune would wait for ever and say nothing."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray import tune

from harness.data.plan import Plan
from harness.spec.quantities import format_duration

_FLAGS = {"GPU": "--num-gpus", "CPU": "--num-workers"}
# On one machine, where nothing is to be waited for.
_PLACEMENT_SECONDS = 120.0
_FIRST_WORD_SECONDS = 20.0
_REMINDER_SECONDS = 60.0


def request_of(config: Mapping[str, Any]) -> Any:
    if not config["node"]:
        return tune.PlacementGroupFactory(config["bundles"])
    selectors = [{"ray.io/node-id": config["node"]}, *({} for _ in config["bundles"][1:])]
    return tune.PlacementGroupFactory(config["bundles"], bundle_label_selector=selectors)


class PendingPlacement:
    """One trial's wait for its resources."""

    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self._plan = plan
        self._say = say
        self._bundles = plan.spec.resources.bundles()
        self._since = time.monotonic()
        self._speak_at = self._since + (0 if self._lack() else _FIRST_WORD_SECONDS)

    def config(self) -> dict[str, Any]:
        """The learner goes on the driver's node if it can, as losing that ends the run anyway."""
        node = None
        if self._plan.on_cluster and self._plan.is_alone:
            own = ray.get_runtime_context().get_node_id()
            free = ray._private.state.available_resources_per_node().get(own, {})
            node = own if _fits(self._bundles[0], free) else None
        return {"bundles": self._bundles, "node": node}

    def refusal(self) -> str | None:
        if self._plan.on_cluster or not (lack := self._lack()):
            return None
        return (
            f"{lack[0]} and can never grant it. Lower {lack[1]}, or use a machine that has enough."
        )

    def check(self, is_queued: bool) -> str | None:
        """Why it waits in vain. `is_queued` if it waits behind this command's other trials."""
        now, limit = time.monotonic(), self._plan.spec.resources.wait
        if is_queued:
            self._since, self._speak_at = now, now + _FIRST_WORD_SECONDS
        waited = now - self._since
        if not self._plan.on_cluster and waited > _PLACEMENT_SECONDS:
            return (
                f"Ray has not started the trial in {_PLACEMENT_SECONDS:g}s. Other work may hold "
                "its CPUs or GPUs; if not, see raylet.err in the logs."
            )
        if not self._plan.on_cluster or now < self._speak_at:
            return None
        self._speak_at = now + _REMINDER_SECONDS
        if not (lack := self._lack()):
            self._say(
                "Waiting for the trial to start. Other jobs may hold the cluster's resources."
            )
        elif waited >= limit:
            return (
                f"{lack[0]}, also after {format_duration(limit)}. Lower {lack[1]}, add nodes, or "
                "raise resources.wait."
            )
        else:
            self._speak_at = min(self._speak_at, self._since + limit)
            left = format_duration(limit - waited)
            self._say(f"{lack[0]}. Waiting up to {left} for an autoscaler or more nodes.")
        return None

    def _lack(self) -> tuple[str, str] | None:
        """What even an idle Ray could not grant, and the flag that asks for it."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        for kind, flag in _FLAGS.items():
            wanted = math.fsum(bundle.get(kind, 0) for bundle in self._bundles)
            if wanted > (offered := math.fsum(node.get(kind, 0) for node in nodes)):
                return f"The run asks for {wanted:g} {kind}, but Ray has {offered:g}", flag
        if not all(any(_fits(bundle, node) for node in nodes) for bundle in self._bundles):
            return (
                "A learner needs a GPU and a CPU on one node, but Ray has none such",
                "--num-gpus",
            )
        return None


def _fits(bundle: Mapping[str, float], offered: Mapping[str, float]) -> bool:
    return all(offered.get(kind, 0) >= amount for kind, amount in bundle.items())
