"""A pytest plugin that seeds the global generators before each test and each fixture.

Otherwise a test's draws would depend on the tests that xdist gave to its worker before it.
"""

import random

import numpy as np
import pytest

from envs.seeding import derive_seed


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    _seed_globals(request.config, fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    _seed_globals(item.config, item.name)


def _seed_globals(config, name):
    import torch

    seed = derive_seed(config.getoption("--seed"), name)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
