"""Shaping functions and callbacks that take arguments, log, and keep state through a resume."""

from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.data.user_state import decode_state, encode_state
from tests.support import lines

OWN = "tests.own_methods"
VISITS = {"function": f"{OWN}:visits", "function_args": {"bonus": 2}}

keys = st.one_of(st.integers(), st.text(), st.binary(), st.tuples(st.integers(), st.text()))
values = st.recursive(
    st.one_of(st.none(), st.booleans(), st.floats(allow_nan=False), keys),
    lambda inner: st.one_of(
        st.lists(inner), st.dictionaries(keys, inner), st.sets(keys), st.tuples(inner, inner)
    ),
    max_leaves=12,
)


@given(st.dictionaries(keys, values, max_size=4))
def test_a_state_comes_back_as_it_was(state):
    assert decode_state(encode_state(state, "x")) == state


def test_containers_and_arrays_keep_their_types():
    state = {
        "counter": Counter(a=2),
        "default": defaultdict(list, b=[1]),
        "deque": deque([1, 2], 5),
        "array": np.eye(2, dtype=np.uint8),
        "scalar": np.float32(1.5),
        "tensor": torch.ones(2),
    }
    assert repr(decode_state(encode_state(state, "x"))) == repr(state)


def test_what_cannot_be_stored_is_named():
    with pytest.raises(harness.RunError, match="my:thing cannot be saved: it holds a function"):
        encode_state({"a": [lambda: 1]}, "my:thing")


@pytest.mark.parametrize("env", [{}, {"env": {"substrate": "coins", "max_length": 10}}])
def test_a_shaping_function_keeps_a_state_for_each_runner(train, env):
    result = train(env | {"shaping": VISITS, "resources.runners": 2})
    train({"stop.env_steps": 400, "shaping.function_args.bonus": 5}, None, resume=result.folder)
    logged = lines(result.folder)
    assert [line["custom"]["calls"] for line in logged] == [25.5, 75.5, 125.5, 175.5]
    episodes = lines(result.folder, "episodes.jsonl")
    shaped = [round(next(iter(each["agents"].values()))["shaped_return"]) for each in episodes]
    assert (shaped[0], shaped[-1]) == (20, 50)


def test_each_policy_and_lesson_can_have_its_own_arguments(train):
    overrides = {"env.factory": f"{OWN}:Repeated", "policies.sharing": "independent"}
    overrides["policies.overrides"] = {"b": {"shaping": {"function_args": {"bonus": 7}}}}
    overrides["curriculum"] = [
        {"name": "first", "until": {"env_steps": 100}},
        {"name": "second", "shaping": {"function_args": {"bonus": 3}}},
    ]
    episodes = lines(train(overrides | {"shaping": VISITS}).folder, "episodes.jsonl")
    shaped = [[round(a["shaped_return"]) for a in each["agents"].values()] for each in episodes]
    assert (shaped[0], shaped[-1]) == ([20, 70], [30, 70])


def test_a_callback_takes_arguments_and_keeps_its_state(train):
    result = train({"callbacks": {"name": f"{OWN}:Updates", "args": {"step": 10}}})
    train({"stop.env_steps": 400}, None, resume=result.folder)
    assert [line["custom"]["total"] for line in lines(result.folder)] == [10, 20, 30, 40]
    assert (result.folder / "total.txt").read_text() == "40"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shaping": VISITS | {"function_args": {"bonsu": 1}}}, "no `bonsu`. Did you mean 'bonus'"),
        ({"shaping.function": f"{OWN}:visits"}, "missing .*'bonus'. Give it under function_args"),
        ({"shaping.function_args.bonus": 1}, "need a `function`"),
        ({"callbacks": {"name": f"{OWN}:Updates", "args": {"stpe": 1}}}, "Did you mean 'step'"),
    ],
)
def test_wrong_arguments_are_refused(train, overrides, message):
    with pytest.raises(harness.InputError, match=message):
        train(overrides)
