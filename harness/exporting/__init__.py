"""Policies as ONNX files, built from their descriptions and weights."""

from harness.errors import InputError, RunError
from harness.exporting import contract
from harness.exporting.plain_model import plain_model
from harness.exporting.unity_model import unity_model
from harness.policy.description import PolicyDescription
from harness.store.formats import Arrays


def to_onnx(description: PolicyDescription, weights: Arrays) -> bytes:
    """Return a policy as an ONNX file: in Unity's form if it was trained there, or else plain."""
    if description.traits.stock:
        raise InputError(
            "RLlib's connectors are no part of a model, so a policy of the algorithm rllib cannot "
            "be exported. Train its module with network.module and one of our algorithms."
        )
    if not description.is_for_unity:
        return plain_model(description, weights).SerializeToString()
    model = unity_model(description, weights)
    if breaches := contract.breaches(model):
        raise RunError(f"The exported model is not one that Unity loads: {'; '.join(breaches)}.")
    return model.SerializeToString()
