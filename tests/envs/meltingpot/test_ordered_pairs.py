"""The deterministic mode's `pairs` repeats for a seed, and over seeds puts no key first."""

import collections
import re
from pathlib import Path

import pytest
from scipy import stats

from envs.meltingpot import imports, lua_engine

# The engine's Lua has no other way in, so a level does the work and reports it as an error.
LEVEL = """
return {init = function(_, settings)
  local orders = {}
  for seed = 1, 4800 do
    local order = ''
    local players = {OID_1_avatar = 'a', OID_2_avatar = 'b', OID_3_avatar = 'c', OID_4_avatar = 'd'}
    for _, slot in dofile(settings.source)(seed)(players) do order = order .. slot end
    orders[seed] = order
  end
  error('<' .. table.concat(orders, ' ') .. '>')
end}
"""


def orders(folder):
    """Return the order in which `pairs` visits four players, for each of 4800 seeds."""
    dmlab2d = imports.import_dmlab2d()
    (folder / "level.lua").write_text(LEVEL)
    source = lua_engine.LEVEL.with_name("ordered_pairs.lua")
    settings = {"levelName": str(folder / "level.lua"), "source": str(source)}
    with pytest.raises(ValueError, match="<") as report:
        dmlab2d.Lab2d(str(Path(dmlab2d.__file__).parents[1]), settings)
    return re.search("<([a-d ]+)>", str(report.value))[1].split()


def test_every_order_of_the_players_is_equally_likely(tmp_path):
    drawn = orders(tmp_path)
    counts = collections.Counter(drawn)
    assert len(drawn) == 4800
    assert len(counts) == 24
    assert stats.chisquare(list(counts.values())).pvalue > 0.01
    assert orders(tmp_path) == drawn
