"""Finds the class behind an algorithm's settings, and the policies that each instance trains."""

from collections.abc import Iterable
from typing import Any

from harness.algorithms.base import Algorithm
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.spec.model import Spec

AnyAlgorithm = Algorithm[Any, Any, Any]


def algorithm_class(settings: AlgorithmSpec) -> type[AnyAlgorithm]:
    """Import and return the `Algorithm` that these settings are for."""
    found: type[AnyAlgorithm] = settings.load_class()
    return found


def policies_by_instance(spec: Spec, policies: Iterable[str]) -> list[tuple[str, ...]]:
    """Group `policies` by the instance of an algorithm that trains them, keeping their order."""
    groups: dict[tuple[str, str | None], list[str]] = {}
    for policy in policies:
        settings = spec.algorithm_for(policy)
        key = settings.name, None if settings.needs.joint_loss else policy
        groups.setdefault(key, []).append(policy)
    return [tuple(group) for group in groups.values()]
