"""Finds which branches of a level's rules some episodes reach, and plants a fault in each.

The rules are compiled with every condition `c` rewritten as `probe(number, c)`, which counts its
outcomes and can be told to force one. So one compilation serves all the faults. This has to happen
in a process that has not imported the rules.
"""

import ast
import importlib.machinery
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from envs.compiling import array_view

_PACKAGES = ("envs.meltingpot.compiled.levels.", "envs.meltingpot.compiled.components.")
_SECONDS_PER_EPISODE = 10
# For each condition: how often it was false, how often true, and 0 or 1 + its forced outcome.
_TABLE = np.zeros((1000, 3), np.int64)
_ADDRESS = _TABLE.ctypes.data
# Each condition's place and text, by its number.
_conditions = []


@dataclass(frozen=True)
class Audit:
    """Branches as "module: condition is False". A fault makes its condition never take one."""

    branches: list[str]
    reached: list[str]
    # Those whose fault made an episode differ from the Lua engine's.
    caught: list[str]


def audit(recordings):
    """Return the `Audit` of the level that these recordings are of."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # As bytes, because unpickling them would import the rules too early.
        return pool.submit(_audit, pickle.dumps(recordings)).result()


@intrinsic
def _pointer(context, address):
    def build(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return numba.types.voidptr(address), build


@array_view
def probe(number, outcome):
    entry = numba.carray(_pointer(_ADDRESS), (1000, 3), np.int64)[number]
    entry[1 if outcome else 0] += 1
    return entry[2] == 2 if entry[2] else outcome


class _Prober(ast.NodeTransformer):
    def __init__(self, module):
        self._module = module
        self._function = None

    def visit_FunctionDef(self, node):
        is_rule = {"compiled", "staticmethod"} & set(map(ast.unparse, node.decorator_list))
        self._function = node.name
        return self.generic_visit(node) if is_rule else node

    def visit_If(self, node):
        self.generic_visit(node)
        if not (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)):
            text = ast.unparse(node.test)
            node.test = ast.parse(f"_probe({len(_conditions)}, bool({text}))", mode="eval").body
            _conditions.append(f"{self._module}.{self._function}: {text}")
        return node

    visit_IfExp = visit_If


class _ProbingLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        tree = _Prober(name.rpartition(".")[2]).visit(ast.parse(self.get_source(name)))
        return compile(ast.unparse(tree), self.path, "exec")

    def exec_module(self, module):
        module._probe = probe
        super().exec_module(module)


class _ProbingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if not name.startswith(_PACKAGES):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _ProbingLoader(name, spec.origin)
        return spec


def _audit(pickled):
    sys.meta_path.insert(0, _ProbingFinder)
    from tests.support.engine_parity import replays

    recordings = pickle.loads(pickled)
    recordings[0].case.substrate()  # This finds Melting Pot, which may be in the real cache.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HARNESS_CACHE_DIR"] = cache  # The probed rules must not end up in that one.
        counts = []
        for recording in recordings:
            _TABLE[:] = 0
            assert replays(recording)
            counts.append(_TABLE[:, :2].copy())
    branches, reached, caught = [], [], []
    for number, condition in enumerate(_conditions):
        for outcome in (False, True):
            branches.append(f"{condition} is {outcome}")
            taken = np.array(counts)[:, number, int(outcome)]
            if taken.any():
                reached.append(branches[-1])
                # The episodes that take the branch most often show its fault soonest.
                # Some faults show only in a variant, so those follow.
                ranked = [recordings[i] for i in np.argsort(-taken) if taken[i]]
                telling = ranked[:12] + [each for each in ranked[12:] if each.case.changes]
                if _differs(replays, telling, number, not outcome):
                    caught.append(branches[-1])
    return Audit(branches, reached, caught)


def _differs(replays, recordings, number, forced):
    """Replay with a forced condition, in a child process, because that may crash or hang."""
    if (child := os.fork()) == 0:
        status = 1
        try:
            _TABLE[number, 2] = 1 + forced
            signal.alarm(_SECONDS_PER_EPISODE * len(recordings))
            status = int(not all(map(replays, recordings)))
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] != 0
