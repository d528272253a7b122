"""Checks of stamina and grappling, which several levels have."""

from envs.meltingpot.checks import looks
from envs.meltingpot.checks.common import Check
from envs.meltingpot.checks.placed import Part, Placed, is_number

_AMOUNTS = ("amountRed", "amountYellow", "amountGreen", "amountInvisible")
_PAUSES = ("greenFreezeTime", "yellowFreezeTime", "redFreezeTime")


def check_loss(part: Part, key: str) -> None:
    """Refuse an argument that would leave a fraction of stamina, which no bar can show."""
    part.must_count(key, 0, 10**6, "as the bars show whole points of stamina")


def _stamina(stamina: Part, placed: Placed) -> None:
    for bar in placed.named("StaminaBar")[:1]:
        most = sum(state.startswith("level_") for state in bar.states) - 1
        stamina.must_count("maxStamina", 1, most, "as the bars have states for no more")
    most = sum(stamina[key] for key in _AMOUNTS) - 1
    wanted = f"{most:g}, which is 1 less than the sum of {', '.join(_AMOUNTS)}"
    stamina.must("maxStamina", stamina["maxStamina"] == most, wanted)
    kind = dict(stamina["classConfig"])
    name, rate = kind.pop("name", None), kind.pop("decrementRate", 1)
    is_valid = isinstance(name, str) and is_number(rate) and 0 < rate <= 1
    is_valid &= kind.keys() == {*_PAUSES} and all(is_number(n) and n >= 0 for n in kind.values())
    wanted = f"a name, {', '.join(_PAUSES)} from 0, and perhaps a decrementRate above 0 and up to 1"
    stamina.must("classConfig", is_valid, wanted)


def _observation(observer: Part, _: Placed) -> None:
    is_stamina = observer.get("staminaComponent", "Stamina") == "Stamina"
    observer.must("staminaComponent", is_stamina, "Stamina")


def _ready_to_grapple(observer: Part, _: Placed) -> None:
    observer.must("zapperComponent", observer.get("zapperComponent") == "Grappling", "Grappling")


def _grappling(grappling: Part, placed: Placed) -> None:
    is_list = not isinstance(grappling["shape"], str)
    grappling.must("shape", is_list, "a picture for each of the 4 orientations")
    looks.check_brush(grappling, placed)


CHECKS: dict[str, Check] = {
    "Stamina": _stamina,
    "StaminaObservation": _observation,
    "Grappling": _grappling,
    "ReadyToShootObservation": _ready_to_grapple,
}
