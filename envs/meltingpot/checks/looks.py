"""Checks of the sprites that components draw."""

from collections.abc import Mapping, Sequence
from typing import Any

from envs.meltingpot.checks.placed import Part, Placed, is_number

COLOUR = "3 or 4 numbers from 0 to 255 for each colour"

_KEYS = ("spriteNames", "spriteRGBColors", "spriteShapes", "palettes", "noRotates")
_ORIENTATIONS = 4


def is_colour(colour: Sequence[Any]) -> bool:
    """Return whether these are a colour's red, green, blue and perhaps its opacity."""
    return len(colour) in (3, 4) and all(is_number(each) and 0 <= each < 256 for each in colour)


def check_appearance(part: Part, placed: Placed) -> None:
    """Refuse an `Appearance` or `AdditionalSprites` whose lists do not describe each sprite."""
    is_custom = part.component != "Appearance"
    keys = [f"custom{key[0].upper()}{key[1:]}" if is_custom else key for key in _KEYS]
    names, colours, shapes, palettes, fixed = keys
    mode, drawn = part.get("renderMode", "colored_square"), part.get(names, ())
    if mode == "invisible":
        return
    is_used = all(each in placed.sprites for each in drawn)
    part.must(names, is_used, "among the sprites that the game's states show")
    for key in [colours] if mode == "colored_square" else [shapes, palettes]:
        wanted = f"a list with an entry for each of the {len(drawn)} in {names}"
        part.must(key, len(part.get(key, ())) >= len(drawn), wanted)
    for index in range(len(drawn)):
        if mode == "colored_square":
            part.must(colours, is_colour(part[colours][index]), COLOUR)
            continue
        shape, given = part[shapes][index], part.get(fixed, ())
        # Past the end of a list that the config has given, Lua finds a value that is true.
        is_fixed = given and (index >= len(given) or given[index])
        wanted = "true for a sprite that has a shape for each orientation"
        part.must(fixed, is_fixed or isinstance(shape, str), wanted)
        _check_picture(part, shapes, shape, palettes, part[palettes][index])


def check_brush(brush: Part, _: Placed) -> None:
    """Refuse a `Paintbrush` that has no picture for some orientation."""
    _check_picture(brush, "shape", brush["shape"], "palette", brush["palette"])


def check_reach(beam: Part, _: Placed) -> None:
    """Refuse an `InteractBeam` that has no picture."""
    beam.must("shapes", isinstance(beam["shapes"][0], str), "a list with one picture")
    _check_picture(beam, "shapes", beam["shapes"][0], "palettes", beam["palettes"][0])


def _check_picture(
    part: Part, shape_key: str, shape: Any, palette_key: str, palette: Mapping[str, Any]
) -> None:
    texts = [shape] if isinstance(shape, str) else shape
    is_whole = isinstance(shape, str) or len(shape) == _ORIENTATIONS
    wanted = "one picture for a sprite, or one for each of the 4 orientations"
    part.must(shape_key, is_whole and all(text.strip() for text in texts), wanted)
    colours = set(map(tuple, palette.values()))
    is_uniform = len(set(map(len, colours))) == 1 and all(map(is_colour, colours))
    part.must(palette_key, is_uniform, f"{COLOUR}, and as many for each")
    for character in sorted(set().union(*texts) - {*map(str, palette), " ", "\n"}):
        remedy = f"It lacks {character!r}."
        part.must(palette_key, False, f"colours for every character in {shape_key}", remedy)
