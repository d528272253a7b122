"""Requests a trial's cores and GPUs, and reports on the wait. Tune would wait in silence."""

import heapq
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray import tune

from harness.cluster import ray_private
from harness.data.plan import Plan
from harness.spec.quantities import format_duration

_FLAGS = {"GPU": "--num-gpus", "CPU": "--num-workers"}
# The limit on one machine, where there is no autoscaler to wait for.
_PLACEMENT_SECONDS = 120.0
_FIRST_NOTE_SECONDS = 20.0
_REMINDER_SECONDS = 60.0


def request_of(config: Mapping[str, Any]) -> tune.PlacementGroupFactory:
    """Return the resources for a trial whose config has the keys of `PendingPlacement.config`."""
    bundles, options = config["bundles"], {}
    if config["node"]:
        selectors = [{"ray.io/node-id": config["node"]}, *({} for _ in bundles[1:])]
        options = {"bundle_label_selector": selectors}
    # A lone worker lives in the trial's process. With several, that process only waits for them.
    return tune.PlacementGroupFactory(
        [{}, *bundles] if config["learners"] > 1 else bundles, **options
    )


class PendingPlacement:
    """One trial's wait for its resources."""

    def __init__(self, plan: Plan, say: Callable[[str], None], is_restart: bool) -> None:
        """After a restart on a cluster that has lost nodes, the trial shares the others' cores."""
        self._plan = plan
        self._say = say
        self._may_shrink = is_restart and plan.on_cluster and not plan.stock_bundles
        self.bundles = self._bundles_to_ask_for()
        self._since = time.monotonic()
        self._note_at = self._since + (0 if self._shortage() else _FIRST_NOTE_SECONDS)

    def config(self) -> dict[str, Any]:
        """Return the trial's `bundles`, and the `node` for the first one if that matters.

        The trial goes on the driver's node if it can, as losing that node ends the run anyway.
        """
        node = None
        if self._plan.on_cluster and self._plan.is_alone:
            drivers_node = ray.get_runtime_context().get_node_id()
            if _fits(self.bundles[0], ray_private.free_resources(drivers_node)):
                node = drivers_node
        return {
            "bundles": self.bundles,
            "node": node,
            # RLlib's bundles begin with that of the trial's process.
            "learners": 1 if self._plan.stock_bundles else self._plan.spec.resources.learner_count,
        }

    def refusal(self) -> str | None:
        """Return why a Ray on one machine can never place the trial, or None if it can."""
        if self._plan.on_cluster or not (shortage := self._shortage()):
            return None
        cause, flag = shortage
        return f"{cause} and can never grant it. Lower {flag}, or use a machine that has enough."

    def check(self, is_queued: bool) -> str | None:
        """Return why the trial has waited too long, or None. Tell the user of a long wait.

        `is_queued` says that it waits behind this command's other trials, which does not count.
        """
        now = time.monotonic()
        limit = self._plan.spec.resources.wait
        if is_queued:
            self._since = now
            self._note_at = now + _FIRST_NOTE_SECONDS
        waited = now - self._since
        if not self._plan.on_cluster and waited > _PLACEMENT_SECONDS:
            return (
                f"Ray has not started the trial in {_PLACEMENT_SECONDS:g}s. Other work may hold "
                "its CPUs or GPUs; if not, see raylet.err in the logs."
            )
        if not self._plan.on_cluster or now < self._note_at:
            return None
        self._note_at = now + _REMINDER_SECONDS
        if not (shortage := self._shortage()):
            self._say(
                "Waiting for the trial to start. Other jobs may hold the cluster's resources."
            )
            return None
        cause, flag = shortage
        if waited >= limit:
            return (
                f"{cause}, also after {format_duration(limit)}. Lower {flag}, add nodes, or "
                "raise resources.wait."
            )
        self._note_at = min(self._note_at, self._since + limit)
        left = format_duration(limit - waited)
        self._say(f"{cause}. Waiting up to {left} for an autoscaler or more nodes.")
        return None

    def is_outdated(self) -> bool:
        """Return whether it should ask again. Ray takes a while to call a node dead."""
        return self._may_shrink and self._bundles_to_ask_for() != self.bundles

    def _bundles_to_ask_for(self) -> list[dict[str, float]]:
        if not self._may_shrink:
            return self._plan.bundles
        return shrunk_to_fit(self._plan.bundles, [node.get("CPU", 0) for node in _nodes()])

    def _shortage(self) -> tuple[str, str] | None:
        """Return what even an idle Ray could not grant, and the flag that asks for it."""
        nodes = _nodes()
        for kind, flag in _FLAGS.items():
            wanted = math.fsum(bundle.get(kind, 0) for bundle in self.bundles)
            if wanted > (offered := math.fsum(node.get(kind, 0) for node in nodes)):
                return f"The run asks for {wanted:g} {kind}, but Ray has {offered:g}", flag
        if not all(any(_fits(bundle, node) for node in nodes) for bundle in self.bundles):
            return (
                "A learner needs a GPU and a CPU on one node, but Ray has none such",
                "--num-gpus",
            )
        return None


def shrunk_to_fit(bundles: list[dict[str, float]], cores: list[float]) -> list[dict[str, float]]:
    """Return the bundles with the largest share of their CPUs that nodes of these `cores` hold."""
    for twentieths in range(20, 0, -1):
        sizes = [bundle["CPU"] * twentieths / 20 for bundle in bundles]
        sizes = [math.floor(size) if size > 1 else size for size in sizes]  # As Ray demands.
        free = [-each for each in cores]
        heapq.heapify(free)
        for size in sizes:
            heapq.heapreplace(free, free[0] + size)
        if max(free) < 1e-6:
            return [bundle | {"CPU": size} for bundle, size in zip(bundles, sizes, strict=True)]
    return bundles


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _fits(bundle: Mapping[str, float], offered: Mapping[str, float]) -> bool:
    return all(offered.get(kind, 0) >= amount for kind, amount in bundle.items())
