"""Both engines on variants with extreme arguments, in a process that checks every index.

`scripts/parity/drawn_variants.py` draws many more.
"""

from collections import Counter

import pytest

from tests.support import drawn_variants as drawn
from tests.support.engine_parity import Case

pytestmark = pytest.mark.system

LEVELS = drawn.substrates_by_level()
NO_RIVER = "WWWWWWWW\nWPPPPPPW\nWP BB PW\nWWWWWWWW"
CLEAN_RIVER = "WWWWWWWW\nWPPPPPPW\nWPHBBHPW\nWWWWWWWW"
WALLS = "\n".join([*["R" * 30] * 13, "P" * 9 + "R" * 21, *["R" * 30] * 12])
WIDE_CLAIMS = {"beamLength": 15, "beamRadius": 6}
EDGES = {
    "no river": ("clean_up", {"map": NO_RIVER}),
    "no threshold": ("clean_up", {"map": CLEAN_RIVER, "AppleGrow": {"thresholdDepletion": 0}}),
    "zaps without a cooldown": ("commons_harvest__open", {"Zapper": {"cooldownTime": 0}}),
    "gifts without a cooldown": ("gift_refinements", {"GiftBeam": {"cooldownTime": 0}}),
    "half a frame": ("commons_harvest__open", {"Zapper": {"framesTillRespawn": 2.5}}),
    "a large view": ("coins", {"Avatar": {"view": {"left": 30, "forward": 0, "backward": 17}}}),
    "wide claims": (
        "territory__rooms",
        {"map": WALLS, "Resource": {"rewardRate": 0.001}, "ResourceClaimer": WIDE_CLAIMS},
    ),
}


@pytest.fixture(scope="module")
def pool():
    with drawn.bounds_checked_pool(1) as started:
        yield started


@pytest.mark.parametrize("level", LEVELS)
def test_the_engines_agree_on_drawn_variants_or_both_refuse_them(pool, level):
    played = pool.submit(drawn.play_drawn, LEVELS[level], range(24)).result()
    assert [each for each in played if each[1] not in drawn.RIGHT] == []
    counts = Counter(outcome for _, outcome in played)
    assert counts[drawn.EQUAL] >= 3
    assert counts[drawn.REFUSED] >= 1


@pytest.mark.parametrize("edge", EDGES)
def test_the_engines_agree_where_a_rule_divides_by_zero_or_needs_much_room(pool, edge):
    name, changes = EDGES[edge]
    case = Case(name, 1, "random", changes=changes, max_steps=40 if "wide" in edge else 150)
    assert pool.submit(drawn.outcome, case).result() == drawn.EQUAL
