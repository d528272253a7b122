"""A policy's actor as operators. It follows `PolicyNetwork`, and tests hold the two equal."""

from collections.abc import Mapping

import numpy as np

from harness.policy.description import (
    AGENT_INDEX,
    ATTENTION_ROUNDS,
    LOG_STD_RANGE,
    MASK_PENALTY,
    NORMALIZED_RANGE,
    PREVIOUS_ACTION,
    VARIANCE_FLOOR,
    PolicyDescription,
)
from harness.policy.onnx.builder import OPSET, Graph
from harness.spec.network import POOL_SIDE
from harness.store.formats import Arrays

MEMORY = "memory"


def declare_inputs(graph: Graph, description: PolicyDescription) -> dict[str, str]:
    """`ActorGraph`'s tensors, but for the memory, from inputs in the environment's own form."""
    spec, tensors = description.network, {}
    for part in description.observations:
        tensor = graph.input(part.name, part.shape, part.dtype)
        if part.dtype != "float32":
            tensor = graph.cast(tensor, "float32")
        if part.kind == "pixels":
            tensor = graph.op("Mul", tensor, 1 / 255)
        if part.is_image:
            tensor = graph.op("Transpose", tensor, perm=[0, 3, 1, 2])
        tensors[part.name] = tensor
    if spec.agent_id:
        tensors[AGENT_INDEX] = graph.input(AGENT_INDEX, [], "int64")
    if spec.previous_action:
        tensors[PREVIOUS_ACTION] = graph.input(PREVIOUS_ACTION, [description.codec().width])
    return tensors


class ActorGraph:
    """`tensors` are the network's inputs and its `memory`, all float but for the agent's index.

    Pixels are already from 0 to 1, and every picture has its channels first.
    """

    def __init__(
        self,
        graph: Graph,
        description: PolicyDescription,
        weights: Arrays,
        tensors: Mapping[str, str],
    ) -> None:
        self._graph = graph
        self._description = description
        self._spec = description.network
        self._codec = description.codec()
        self._weights = weights
        self._tensors = tensors
        # The LSTM's state afterwards.
        self.memory: str | None = None
        self.features = self._trunk()

    def logits(self) -> str:
        """What `PolicyNetwork` gives."""
        graph, codec, mask = self._graph, self._codec, self._description.mask
        outputs, choices = self._linear("action_head", self.features), sum(codec.branches)
        if mask is None and not codec.continuous:
            return outputs
        columns = [graph.columns(outputs, 0, choices)] if choices else []
        if mask is not None:
            columns = [graph.op("Sub", columns[0], self._penalty(self._tensors[mask.name]))]
        if codec.continuous:
            mean = graph.columns(outputs, choices, codec.continuous)
            if self._description.style == "squashed":
                log_std = graph.columns(outputs, choices + codec.continuous, codec.continuous)
            else:
                log_std = graph.op("Add", graph.op("Mul", mean, 0), self._weights["log_std"])
            low, high = map(float, LOG_STD_RANGE)
            columns += [mean, graph.op("Clip", log_std, min=low, max=high)]
        return graph.join(columns)

    def _trunk(self) -> str:
        graph, description, tensors = self._graph, self._description, self._tensors
        vector = self._vector()
        seen = [] if vector is None else [vector]
        if self._spec.encoder:
            from harness.policy.own_encoder import trace  # Only this needs torch.

            seen = [graph.include(trace(description, self._weights, OPSET), seen[0])]
        for index, image in enumerate(description.images):
            seen.append(self._convolve(f"trunk.conv.{index}", tensors[image.name]))
        for index, table in enumerate(description.tables):
            name = f"trunk.attention.{index}"
            seen.append(self._attend(name, tensors[table.name], table.shape[0], vector))
        prev_action = self._previous_action()
        features = graph.join([*seen, *([] if self._spec.lstm else prev_action)])
        for depth in range(len(self._spec.hidden)):
            features = self._linear(f"trunk.hidden.{depth}", features)
            if depth == 0 and self._spec.agent_id:
                table_of_agents = self._weights["trunk.agent_embedding.weight"]
                own = graph.op("Gather", table_of_agents, tensors[AGENT_INDEX], axis=0)
                features = graph.op("Add", features, own)
            features = self._activate(features)
        return self._remember(graph.join([features, *prev_action])) if self._spec.lstm else features

    def _vector(self) -> str | None:
        graph, columns = self._graph, []
        for part in self._description.flat:
            tensor = self._tensors[part.name]
            if part.is_image:
                tensor = graph.op("Transpose", tensor, perm=[0, 2, 3, 1])
            columns.append(tensor if len(part.shape) == 1 else graph.reshape(tensor, [part.size]))
        if columns and self._spec.normalize:
            deviation = np.sqrt(self._weights["normalizer.variance"] + VARIANCE_FLOOR)
            centred = graph.op("Sub", graph.join(columns), self._weights["normalizer.mean"])
            low, high = map(float, NORMALIZED_RANGE)
            columns = [graph.op("Clip", graph.op("Div", centred, deviation), min=low, max=high)]
        for part in self._description.choices:
            chosen = graph.reshape(self._tensors[part.name], [part.size])
            columns += self._one_hots(graph.op("Sub", chosen, part.starts), part.sizes)
        return graph.join(columns) if columns else None

    def _previous_action(self) -> list[str]:
        if not self._spec.previous_action:
            return []
        row, codec = self._tensors[PREVIOUS_ACTION], self._codec
        continuous = [self._graph.columns(row, len(codec.branches), codec.continuous)] * bool(
            codec.continuous
        )
        return [*self._one_hots(row, codec.branches), *continuous]

    def _one_hots(self, indices: str, sizes: list[int] | tuple[int, ...]) -> list[str]:
        """The index -1, for no choice yet, gives all zeros."""
        graph, hots = self._graph, []
        for column, size in enumerate(sizes):
            distance = graph.op("Sub", graph.columns(indices, column, 1), np.arange(size))
            hots.append(graph.op("Relu", graph.op("Sub", 1, graph.op("Abs", distance))))
        return hots

    def _convolve(self, name: str, image: str) -> str:
        graph = self._graph
        for depth, layer in enumerate(self._spec.conv):
            here, strides = f"{name}.{2 * depth}", [layer.stride] * 2
            if not layer.residual_blocks:
                image = self._activate(self._conv(here, image, strides, pad=0))
                continue
            pad = layer.kernel // 2
            image = self._conv(f"{here}.0", image, [1, 1], pad)
            image = graph.op(
                "MaxPool", image, kernel_shape=[POOL_SIDE] * 2, strides=strides, pads=[0] * 4
            )
            for block in range(2, 2 + layer.residual_blocks):
                inner = self._conv(f"{here}.{block}.first", self._activate(image), [1, 1], pad)
                inner = self._conv(f"{here}.{block}.second", self._activate(inner), [1, 1], pad)
                image = graph.op("Add", image, inner)
            image = self._activate(image)
        return graph.op("Flatten", image, axis=1)

    def _conv(self, name: str, image: str, strides: list[int], pad: int) -> str:
        kernels, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        shape = list(kernels.shape[2:])
        return self._graph.op(
            "Conv", image, kernels, bias, kernel_shape=shape, strides=strides, pads=[pad] * 4
        )

    def _attend(self, name: str, entities: str, rows: int, context: str | None) -> str:
        graph, summaries = self._graph, []
        size = graph.op("ReduceSum", graph.op("Abs", entities), axes=[2], keepdims=1)
        penalty = self._penalty(size)
        for layers in (f"{name}.rounds.{index}" for index in range(ATTENTION_ROUNDS)):
            entities = self._linear_by_row(f"{layers}.embed", entities)
            if context is not None:
                informed = self._linear(f"{layers}.inform", context)
                entities = graph.op(
                    "Add", entities, graph.reshape(informed, [1, self._spec.attention])
                )
            entities = self._activate(entities)
            scores = graph.op("Sub", self._linear_by_row(f"{layers}.score", entities), penalty)
            scores = graph.op("Transpose", scores, perm=[0, 2, 1])
            nothing = graph.op("Mul", graph.columns(scores, 0, 1, axis=2), 0)
            weights = graph.op("Softmax", graph.join([scores, nothing], axis=2), axis=2)
            pooled = graph.op("MatMul", graph.columns(weights, 0, rows, axis=2), entities)
            context = self._linear(f"{layers}.merge", graph.op("Flatten", pooled, axis=1))
            summaries.append(context)
        return graph.op("Sum", *summaries)

    def _remember(self, features: str) -> str:
        """One step of the LSTM, from plain operators, whose meaning no runtime varies."""
        graph, width, weights = self._graph, self._spec.lstm, self._weights
        hidden, cell = (graph.columns(self._tensors[MEMORY], at, width) for at in (0, width))
        matrix = np.hstack([weights[f"trunk.lstm.weight_{part}_l0"] for part in ("ih", "hh")])
        bias = weights["trunk.lstm.bias_ih_l0"] + weights["trunk.lstm.bias_hh_l0"]
        gates = self._gemm(graph.join([features, hidden]), matrix, bias)
        admit, keep, new, show = (
            graph.op(kind, graph.columns(gates, index * width, width))
            for index, kind in enumerate(["Sigmoid", "Sigmoid", "Tanh", "Sigmoid"])
        )
        cell = graph.op("Add", graph.op("Mul", keep, cell), graph.op("Mul", admit, new))
        hidden = graph.op("Mul", show, graph.op("Tanh", cell))
        self.memory = graph.join([hidden, cell])
        return hidden

    def _penalty(self, allowed: str) -> str:
        """Wherever it is zero."""
        graph = self._graph
        is_allowed = graph.cast(graph.op("Greater", graph.op("Abs", allowed), 0), "float32")
        return graph.op("Mul", graph.op("Sub", 1, is_allowed), MASK_PENALTY)

    def _linear(self, name: str, tensor: str) -> str:
        return self._gemm(tensor, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _gemm(self, tensor: str, matrix: np.ndarray, bias: np.ndarray) -> str:
        return self._graph.op("Gemm", tensor, matrix, bias, alpha=1.0, beta=1.0, transB=1)

    def _linear_by_row(self, name: str, tensor: str) -> str:
        product = self._graph.op("MatMul", tensor, self._weights[f"{name}.weight"].T)
        return self._graph.op("Add", product, self._weights[f"{name}.bias"])

    def _activate(self, tensor: str) -> str:
        if self._spec.activation == "swish":
            return self._graph.op("Mul", tensor, self._graph.op("Sigmoid", tensor))
        return self._graph.op(self._spec.activation.capitalize(), tensor)
