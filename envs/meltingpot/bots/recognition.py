"""Recognises the network in a bot's graph, and takes out its weights.

Every operation between the inputs and the action has to match, so an unknown network is never
played as if it were a known one.
"""

import numpy as np

from envs.meltingpot.bots import patterns as match
from envs.meltingpot.bots.graph import Node, UnknownModelError, read_step
from envs.meltingpot.bots.network import PREVIOUS_ACTION, BotNetwork, Layer
from envs.meltingpot.bots.patterns import bare, constant, equals, operands, require

_OBSERVATION = "_observation_"


def recognise(content: bytes) -> BotNetwork:
    """Return the network in the bytes of a saved_model.pb, or raise `UnknownModelError`."""
    try:
        return _Recogniser(*read_step(content)).network()
    except (LookupError, TypeError, ValueError) as error:  # Such as another number of operands.
        raise UnknownModelError(f"its graph has an unknown form ({error})") from None


class _Recogniser:
    """Walks from the step function's action back to its inputs."""

    def __init__(self, inputs: list[Node], outputs: list[Node]) -> None:
        # The function is `step(key, timestep, state)`, and gives `key, ((action, extras), state)`.
        self._key, self._step_type, *rest = inputs
        state = [each for each in rest if _OBSERVATION not in each.value]
        require(
            self._step_type.value.endswith("step_type") and len(state) in (2, 3), "an LSTM's state"
        )
        self._hidden, self._cell, *self._previous_action = state
        self._action = outputs[1]
        self._next_hidden, self._next_cell, *self._next_action = outputs[-len(state) :]

    def network(self) -> BotNetwork:
        logits = self._sampled_logits()
        goal = None
        if bare(logits).op == "XlaDotV2":
            logits, weights = match.product(logits, match.WEIGHTED_SUM)
            goals, goal = match.dense(match.softmax(weights))
            require(_observation(goals) == "GOAL", "a goal")
            shape = constant(logits.inputs[1])
            require(logits.op == "Reshape" and shape[1] == len(goal.bias), "logits for each weight")
        features, last = match.dense(logits)
        hidden, head = _hidden_layers(features)
        features, lstm = self._lstm(hidden)
        features, torso = _hidden_layers(features)
        appended: list[str] = []
        while bare(features).op == "ConcatV2":
            features, more = _side_by_side(features)
            appended.insert(0, self._appended_name(more))
        convolutions: list[Layer] = []
        while bare(features).op == "Maximum":
            features, layer = match.convolution(match.relu(features))
            convolutions.insert(0, layer)
        require(convolutions, "a convolution")
        require(_observation(match.with_constant(features, "RealDiv", 255)) == "RGB", "a view")
        return BotNetwork(convolutions, appended, torso, lstm, [*head, last], goal)

    def _sampled_logits(self) -> Node:
        """Match `argmax(Gumbel noise + logits)`, a draw from a softmax. Return the logits."""
        choice = bare(self._action)
        if choice.op == "XlaGather":  # It looks the choice up in a table of actions.
            table, index, _ = choice.inputs
            require(_counts_up(table), "the substrate's own actions")
            is_negative, _, choice = map(bare, operands(index, "SelectV2"))
            require(bare(match.with_constant(is_negative, "Less", 0)) is choice, "a plain index")
        is_checked = choice.op == "SelectV2"
        if is_checked:  # It gives -1 if the probabilities are not finite, which they always are.
            is_valid, choice, _ = map(bare, choice.inputs)
            is_finite, is_positive = (bare(e).inputs[0] for e in operands(is_valid, "LogicalAnd"))
            tested = [
                match.chain(is_finite, "IsFinite"),
                match.with_constant(is_positive, "GreaterEqual", 0),
            ]
        scores, indices, lowest, _ = operands(choice, "XlaVariadicReduceV2")
        require(choice.value == 1 and _counts_up(indices) and equals(lowest, -np.inf), "an argmax")
        require(all(bare(each) is choice for each in self._next_action), "a previous action")
        noise, logits = operands(scores, "AddV2")
        uniform = match.chain(noise, "Neg", "Log", "Neg", "Log")
        require(uniform.sources == self._key.sources, "Gumbel noise")
        if not is_checked:
            return logits
        is_own = all(bare(match.softmax(each, axis=2)) is bare(logits) for each in tested)
        require(is_own, "a check of its own probabilities")
        return match.log_softmax(logits, axis=2)

    def _lstm(self, hidden: Node) -> tuple[Node, Layer]:
        """Match the LSTM that gives `hidden`, and return its input and its layer."""
        output_gate, squashed = operands(hidden, "Mul")
        cell = match.chain(squashed, "Tanh")
        is_kept = bare(hidden) is bare(self._next_hidden) and bare(cell) is bare(self._next_cell)
        require(is_kept, "an LSTM's state")
        kept, added = operands(cell, "AddV2")
        forget_gate, old_cell = operands(kept, "Mul")
        input_gate, candidate = operands(added, "Mul")
        gates = [
            match.sigmoid(input_gate),
            match.chain(candidate, "Tanh"),
            match.with_constant(match.sigmoid(forget_gate), "AddV2", 1),
            match.sigmoid(output_gate),
        ]
        all_gates = bare(operands(gates[0], "StridedSlice")[0])
        joined, layer = match.dense(all_gates)
        size = len(layer.bias) // 4
        for index, gate in enumerate(gates):
            whole, start, end, step = operands(gate, "StridedSlice")
            is_in_place = equals(start, [0, index * size]) and equals(end, [1, (index + 1) * size])
            require(bare(whole) is all_gates and is_in_place and equals(step, 1), "an LSTM's gates")
        features, old_hidden = _side_by_side(joined)
        self._check_zeroed_at_first(old_hidden, self._hidden)
        self._check_zeroed_at_first(old_cell, self._cell)
        return features, layer

    def _check_zeroed_at_first(self, node: Node, state: Node) -> None:
        is_first, zeros, later = operands(node, "SelectV2")
        if bare(is_first).op == "NotEqual":  # The flag has been a float in between.
            is_first = match.with_constant(is_first, "NotEqual", 0)
        step_type = bare(match.with_constant(is_first, "Equal", 0))
        is_reset = step_type is self._step_type and equals(zeros, 0) and bare(later) is state
        require(is_reset, "a state that starts at zero")

    def _appended_name(self, node: Node) -> str:
        """Return what joins the convolutions' output: an observation, or the last action."""
        if bare(node).op != "Equal":
            return _observation(node)
        index, choices = operands(node, "Equal")
        action, is_later = operands(index, "Mul")
        step_type = bare(match.with_constant(is_later, "NotEqual", 0))
        is_previous = [bare(action)] == self._previous_action and step_type is self._step_type
        require(is_previous and _counts_up(choices), "a one-hot previous action")
        return PREVIOUS_ACTION


def _hidden_layers(node: Node) -> tuple[Node, list[Layer]]:
    """Match any number of dense layers with ReLU, and return their input and them."""
    layers: list[Layer] = []
    while bare(node).op == "Maximum":
        if bare(operands(match.relu(node), "AddV2")[0]).op != "XlaDotV2":
            break
        node, layer = match.dense(match.relu(node))
        layers.insert(0, layer)
    return node, layers


def _side_by_side(node: Node) -> tuple[Node, Node]:
    left, right, axis = operands(node, "ConcatV2")
    require(equals(axis, 1), "features side by side")
    return left, right


def _observation(node: Node) -> str:
    _, found, name = match.input_name(node).partition(_OBSERVATION)
    require(found, "an observation")
    return name.upper()


def _counts_up(node: Node) -> bool:
    return equals(node, np.arange(constant(node).size))
