"""The `algorithm` block of a stock RLlib `Algorithm`."""

from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.spec.blocks.network import NetworkSpec
from harness.spec.quantities import Text
from harness.spec.section import Reference

OWN_KEYS = ("name", "config", "config_args")


class StockSpec(AlgorithmSpec):
    """RLlib's own algorithm, as the user's config describes it.

    The keys that it inherits keep their defaults. The planner refuses any that a spec sets.
    """

    is_stock = True

    # A function that returns an `AlgorithmConfig`, and its keyword arguments.
    config: Reference
    config_args: dict[Text, Any] | None = None

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in data.items() if key in OWN_KEYS}

    @property
    def network(self) -> NetworkSpec:
        """The `network` in its policies' descriptions, whose `module` names the config."""
        return NetworkSpec(module=self.config, module_args=self.config_args)

    @model_serializer(mode="wrap")
    def _write(self, as_mapping: SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in as_mapping(self).items() if key in OWN_KEYS}
