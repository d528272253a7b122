"""Area queries list their pieces in the same order on both engines, also around a torus."""

import pytest

from tests.support.engine_parity import Case, compare

CONFIG = """
from meltingpot.configs.substrates import chemistry__two_metabolic_cycles as stock

get_config = stock.get_config


def build(roles, config):
    return {**stock.build(roles, config), "topology": "TORUS"}
"""


@pytest.mark.system
@pytest.mark.parametrize(("kind", "radius"), [("disc", 3), ("disc", 6), ("diamond", 4)])
def test_an_area_that_meets_itself_lists_each_molecule_once(kind, radius, tmp_path, monkeypatch):
    (tmp_path / "round_dish.py").write_text(CONFIG)
    monkeypatch.syspath_prepend(tmp_path)
    changes = {
        "config": "round_dish",
        "players": 2,
        "map": "a~~b~~1\n~~h~~~~\n~2~~c~~\n~~~~~3~\n~a~~h~b",
        "Cell": {"queryType": kind, "radius": radius},
    }
    compare(Case("chemistry__two_metabolic_cycles", 1, "random", changes=changes, max_steps=60))
