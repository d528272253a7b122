"""Samples actions inside an ONNX graph, for exported models."""

from dataclasses import dataclass

from harness.policy.description import PolicyDescription
from harness.policy.onnx.builder import Graph


@dataclass(frozen=True)
class ActionTensors:
    """The names of the tensors that hold an action. A part that the policy lacks is None."""

    # int64 [batch, branches]
    discrete: str | None
    # [batch, continuous actions], before they are scaled and clipped.
    continuous: str | None


def sample_and_mode(
    graph: Graph, description: PolicyDescription, logits: str
) -> tuple[ActionTensors, ActionTensors]:
    """Add operators for a sampled action and for the most likely one, and return both."""
    codec = description.codec()
    start = 0
    sampled, likeliest = [], []
    for size in codec.branches:
        scores = graph.columns(logits, start, size)
        likeliest.append(graph.op("ArgMax", scores, axis=1, keepdims=1))
        if description.style == "greedy":
            sampled.append(likeliest[-1])
        else:
            # Unity's own models give `Multinomial` its log-probabilities in just this way.
            log_probs = graph.op("Log", graph.op("Softmax", scores, axis=1))
            sampled.append(graph.op("Multinomial", log_probs, dtype=7, sample_size=1))
        start += size
    mean = noisy = None
    if codec.continuous:
        mean = graph.columns(logits, start, codec.continuous)
        noise = graph.op("RandomNormalLike", mean, dtype=1)
        std = graph.op("Exp", graph.columns(logits, start + codec.continuous, codec.continuous))
        noisy = graph.op("Add", mean, graph.op("Mul", noise, std))
        if description.style == "squashed":
            mean, noisy = graph.op("Tanh", mean), graph.op("Tanh", noisy)
    return (
        ActionTensors(graph.join(sampled) if sampled else None, noisy),
        ActionTensors(graph.join(likeliest) if likeliest else None, mean),
    )
