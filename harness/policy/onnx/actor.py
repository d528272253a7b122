"""A policy's actor as operators. It follows `PolicyNetwork`, and tests hold the two equal."""

from collections.abc import Mapping

import numpy as np

from harness.policy.description import (
    AGENT_INDEX,
    ATTENTION_ROUNDS,
    CELL_WAVES,
    LAYER_NORM_FLOOR,
    LOG_STD_RANGE,
    MASK_PENALTY,
    NORMALIZED_RANGE,
    PREVIOUS_ACTION,
    RNN_STATE,
    TEAM,
    VARIANCE_FLOOR,
    PolicyDescription,
)
from harness.policy.onnx.builder import Graph
from harness.spec.blocks.network import POOL_SIDE
from harness.store.formats import Arrays


def declare_inputs(graph: Graph, description: PolicyDescription) -> dict[str, str]:
    """Add inputs in the environment's form, and return them as `ActorGraph`'s `tensors`.

    The caller adds the LSTM's state.
    """
    spec = description.network
    tensors = {}
    for part in description.parts:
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
    if description.traits.has_messages:
        tensors[TEAM] = graph.input(TEAM, [], "int64")
    return tensors


class ActorGraph:
    """Adds a trunk's operators to a graph. `features` and `rnn_state` name its results.

    `tensors` name the network's inputs and its `RNN_STATE`, all float except for the agent's index.
    Pixels are already from 0 to 1, and every image has its channels first.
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
        # The memory's next state, if there is one.
        self.rnn_state: str | None = None
        # A user's whole network has no heads of ours, so its features are its logits.
        self.features = self._users_network() if self._spec.module else self._trunk()

    def logits(self) -> str:
        """Add the action head, and return the logits [batch, logit_count] of `PolicyNetwork`."""
        graph = self._graph
        codec = self._codec
        mask = self._description.mask
        discrete = sum(codec.branches)
        outputs = self.features if self._spec.module else self._linear("action_head", self.features)
        if mask is None and not codec.continuous:
            return outputs
        columns = [graph.columns(outputs, 0, discrete)] if discrete else []
        if mask is not None:
            columns = [graph.op("Sub", columns[0], self._penalty(self._tensors[mask.name]))]
        if codec.continuous:
            mean = graph.columns(outputs, discrete, codec.continuous)
            if self._description.outputs_log_std:
                log_std = graph.columns(outputs, discrete + codec.continuous, codec.continuous)
            else:
                log_std = graph.op("Add", graph.op("Mul", mean, 0), self._weights["log_std"])
            columns += [mean, graph.clip(log_std, *LOG_STD_RANGE)]
        return graph.join(columns)

    def values(self) -> str:
        """Add the value head on this trunk's features, and return its output [rows, 1]."""
        return self._linear("value_head", self.features)

    def _users_network(self) -> str:
        """Add the operators of the user's whole network, set `rnn_state`, and return its logits."""
        from harness.policy.onnx.tracing import trace_network  # Only this needs torch.

        tensors = {**self._tensors, "vector": str(self._vector())}
        if previous := self._previous_action():
            tensors[PREVIOUS_ACTION] = self._graph.join(previous)
        traced = trace_network(self._description, self._weights, self._graph.opset)
        logits, *state = self._graph.include(traced, tensors)
        self.rnn_state = state[0] if state else None
        return logits

    def _trunk(self) -> str:
        """Add the operators of `Trunk.forward`, and return its features."""
        graph = self._graph
        description = self._description
        tensors = self._tensors
        vector = self._vector()
        encoded = [] if vector is None else [vector]
        if self._spec.encoder:
            from harness.policy.onnx.tracing import trace_encoder  # Only this needs torch.

            traced = trace_encoder(description, self._weights, graph.opset)
            encoded = graph.include(traced, {"vector": encoded[0]})
        for index, image in enumerate(description.images):
            encoded.append(self._convolve(f"trunk.conv.{index}", tensors[image.name]))
        for index, part in enumerate(description.entity_parts):
            name = f"trunk.attention.{index}"
            encoded.append(self._attend(name, tensors[part.name], part.shape[0], vector))
        prev_action = self._previous_action()
        cells = [self._cells()] if self._spec.cells else []
        features = graph.join([*encoded, *([] if self._spec.lstm else prev_action), *cells])
        for depth in range(len(self._spec.hidden)):
            features = self._linear(f"trunk.hidden.{depth}", features)
            if depth == 0 and self._spec.agent_id:
                embeddings = self._weights["trunk.agent_embedding.weight"]
                embedding = graph.op("Gather", embeddings, tensors[AGENT_INDEX], axis=0)
                features = graph.op("Add", features, embedding)
            if self._spec.layer_norm:
                features = self._layer_norm(features)
            features = self._activate(features)
            if depth == 0 and self._spec.min_gru:
                features = self._min_gru_step(features)
        return (
            self._lstm_step(graph.join([features, *prev_action])) if self._spec.lstm else features
        )

    def _vector(self) -> str | None:
        """Return `TrunkInputs.vector`."""
        graph = self._graph
        columns = []
        for part in self._description.flat:
            tensor = self._tensors[part.name]
            if part.is_image:
                tensor = graph.op("Transpose", tensor, perm=[0, 2, 3, 1])
            columns.append(tensor if len(part.shape) == 1 else graph.reshape(tensor, [part.size]))
        if columns and self._spec.normalize:
            deviation = np.sqrt(self._weights["normalizer.variance"] + VARIANCE_FLOOR)
            centred = graph.op("Sub", graph.join(columns), self._weights["normalizer.mean"])
            columns = [graph.clip(graph.op("Div", centred, deviation), *NORMALIZED_RANGE)]
        for part in self._description.discrete_parts:
            chosen = graph.reshape(self._tensors[part.name], [part.size])
            columns += self._one_hots(graph.op("Sub", chosen, part.starts), part.sizes)
        return graph.join(columns) if columns else None

    def _previous_action(self) -> list[str]:
        """Return the columns of `TrunkInputs.prev_action`."""
        if not self._spec.previous_action:
            return []
        row = self._tensors[PREVIOUS_ACTION]
        codec = self._codec
        continuous = self._graph.columns(row, len(codec.branches), codec.continuous)
        one_hots = self._one_hots(row, codec.branches)
        return [*one_hots, continuous] if codec.continuous else one_hots

    def _one_hots(self, indices: str, sizes: list[int] | tuple[int, ...]) -> list[str]:
        """Return a one-hot for each column. The index -1, for no action, gives zeros."""
        graph = self._graph
        one_hots = []
        for column, size in enumerate(sizes):
            distance = graph.op("Sub", graph.columns(indices, column, 1), np.arange(size))
            one_hots.append(graph.op("Relu", graph.op("Sub", 1, graph.op("Abs", distance))))
        return one_hots

    def _convolve(self, name: str, image: str) -> str:
        """Return the flattened output of `convolutions`."""
        graph = self._graph
        for depth, layer in enumerate(self._spec.conv):
            here = f"{name}.{2 * depth}"
            strides = [layer.stride] * 2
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
        """Return the output of `SetAttention`."""
        graph = self._graph
        summaries = []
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

    def _cells(self) -> str:
        """Return the output of `CellEncoder`."""
        graph, description = self._graph, self._description
        image = self._tensors[description.pixel_images[0].name]
        colours = graph.op("Transpose", image, perm=[0, 2, 3, 1])
        colours = graph.reshape(colours, [description.cell_count, 3])
        speeds, phases = np.transpose(CELL_WAVES)
        angles = graph.op("MatMul", colours, np.kron(np.eye(3), 255 * speeds))
        waves = graph.op("Sin", graph.op("Add", angles, np.tile(phases, 3)))
        of_cell, of_own = np.split(self._weights["trunk.cells.hidden.weight"].T, 2)
        own = graph.op("MatMul", graph.columns(waves, description.own_cell, 1), of_own)
        own = graph.op("Add", own, self._weights["trunk.cells.hidden.bias"])
        hidden = self._activate(graph.op("Add", graph.op("MatMul", waves, of_cell), own))
        return graph.op("Flatten", self._linear_by_row("trunk.cells.out", hidden), axis=1)

    def _min_gru_step(self, features: str) -> str:
        """Add one step of `MinGru`, set `rnn_state`, and return its output."""
        graph, width, state = self._graph, self._spec.hidden[0], self._tensors[RNN_STATE]
        gates = self._linear("trunk.min_gru.gates", features)
        candidate, *others = (graph.columns(gates, n * width, width) for n in range(3))
        writing, reading = (graph.op("Sigmoid", each) for each in others)
        change = graph.op("Mul", writing, graph.op("Sub", candidate, state))
        self.rnn_state = graph.op("Add", state, change)
        return graph.op("Add", features, graph.op("Mul", reading, self.rnn_state))

    def _lstm_step(self, features: str) -> str:
        """Add one step of the LSTM, set `rnn_state`, and return the hidden state.

        It is made of plain operators, since runtimes agree on what those mean.
        """
        graph = self._graph
        width = self._spec.lstm
        weights = self._weights
        hidden, cell = (graph.columns(self._tensors[RNN_STATE], at, width) for at in (0, width))
        matrix = np.hstack([weights[f"trunk.lstm.weight_{part}_l0"] for part in ("ih", "hh")])
        bias = weights["trunk.lstm.bias_ih_l0"] + weights["trunk.lstm.bias_hh_l0"]
        gates = self._gemm(graph.join([features, hidden]), matrix, bias)
        # The input, forget, cell and output gates, in torch's order.
        i, f, g, o = (
            graph.op(kind, graph.columns(gates, index * width, width))
            for index, kind in enumerate(["Sigmoid", "Sigmoid", "Tanh", "Sigmoid"])
        )
        cell = graph.op("Add", graph.op("Mul", f, cell), graph.op("Mul", i, g))
        hidden = graph.op("Mul", o, graph.op("Tanh", cell))
        self.rnn_state = graph.join([hidden, cell])
        return hidden

    def _penalty(self, allowed: str) -> str:
        """Return `MASK_PENALTY` where `allowed` is zero, and 0 elsewhere."""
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

    def _layer_norm(self, rows: str) -> str:
        """Return standardised rows. Unity's opset has no operator for that."""
        graph = self._graph
        centred = graph.op("Sub", rows, graph.row_means(rows))
        variance = graph.row_means(graph.op("Mul", centred, centred))
        deviation = graph.op("Sqrt", graph.op("Add", variance, LAYER_NORM_FLOOR))
        return graph.op("Div", centred, deviation)

    def _activate(self, tensor: str) -> str:
        if self._spec.activation == "swish":
            return self._graph.op("Mul", tensor, self._graph.op("Sigmoid", tensor))
        return self._graph.op(self._spec.activation.capitalize(), tensor)
