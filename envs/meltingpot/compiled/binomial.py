"""The binomial distribution, which uses the generator's draws as libstdc++'s does.

Both methods are from Devroye, Non-Uniform Random Variate Generation (1986), section X.4.
"""

import math

from envs.compiling import compiled
from envs.meltingpot.compiled.rng import Rng, uniform

# From this mean on, most of the successes are drawn at once.
_LARGE_MEAN = 8
_ROOT_OF_HALF_PI = math.sqrt(math.pi / 2)


@compiled
def binomial(rng: Rng, count: int, probability: float) -> int:
    """Return how many of `count` trials succeed."""
    if count == 0:
        return 0
    rarer = min(probability, 1 - probability)
    found, chance = 0, rarer
    if count * rarer >= _LARGE_MEAN:
        mean = int(count * rarer)
        found = _with_whole_mean(rng, count, mean)
        # The trials that have failed get the probability that rounding the mean has left over.
        chance = (rarer - mean / count) / (1 - mean / count)
    limit = -math.log(1 - chance)
    waited = 0.0
    while found < count:
        waited += _exponential(rng) / (count - found)
        if waited > limit:
            break
        found += 1
    return found if rarer == probability else count - found


@compiled
def _with_whole_mean(rng: Rng, count: int, mean: int) -> int:
    """Draw by rejection, under half a bell and an exponential tail on each side of the mean."""
    chance = mean / count
    failures = count * (1 - chance)
    variance = mean * (1 - chance)
    # Where each tail begins, and the width of each bell.
    upper = _reach(variance, 32 * mean / (81 * math.pi / 4 * (1 - chance)))
    lower = _reach(variance, 32 * failures / (math.pi / 4 * chance))
    upper_width = math.sqrt(variance) * (1 + upper / (4 * mean))
    lower_width = math.sqrt(variance) * (1 + lower / (4 * failures))
    upper_scale, lower_scale = 2 * upper_width**2 / upper, 2 * lower_width**2 / lower
    lift = 2 * upper / mean
    # The areas of the four parts, summed.
    upper_bell = math.exp(lift) * upper_width * _ROOT_OF_HALF_PI
    bells = upper_bell + lower_width * _ROOT_OF_HALF_PI
    upper_tail = bells + upper_scale * math.exp(upper / failures - upper / upper_scale)
    total = upper_tail + lower_scale * math.exp(-lower / lower_scale)
    spare, has_spare = 0.0, False
    while True:
        part = total * uniform(rng)
        if part <= bells:
            if has_spare:
                normal = spare
            else:
                normal, spare = _two_normals(rng)
            has_spare = not has_spare
            is_upper = part <= upper_bell
            distance = abs(normal) * (upper_width if is_upper else lower_width)
            if distance >= (upper if is_upper else lower):
                continue
            height = (lift if is_upper else 0.0) - normal**2 / 2
        else:
            is_upper = part <= upper_tail
            scale = upper_scale if is_upper else lower_scale
            distance = (upper if is_upper else lower) + scale * _exponential(rng)
            height = (upper / (count - mean) if is_upper else 0.0) - distance / scale
        height -= _exponential(rng)
        # On a GPU, `math.floor` returns a float.
        found = mean + int(math.floor(distance if is_upper else -distance))  # noqa: RUF046
        if 0 <= found <= count:
            ways = _log_orders(count, mean) - _log_orders(count, found)
            if height <= ways + (found - mean) * math.log(chance / (1 - chance)):
                return found


@compiled
def _reach(variance: float, ratio: float) -> float:
    return float(math.floor(max(1.0, math.sqrt(variance * math.log(ratio))) + 0.5))


@compiled
def _log_orders(count: int, found: int) -> float:
    """Return log(found! × (count − found)!)."""
    return math.lgamma(found + 1.0) + math.lgamma(count - found + 1.0)


@compiled
def _exponential(rng: Rng) -> float:
    return -math.log(1 - uniform(rng))


@compiled
def _two_normals(rng: Rng) -> tuple[float, float]:
    """Return two standard normal numbers, by Marsaglia's polar method."""
    while True:
        x = 2 * uniform(rng) - 1
        y = 2 * uniform(rng) - 1
        square = x * x + y * y
        if 0 < square <= 1:
            scale = math.sqrt(-2 * math.log(square) / square)
            return y * scale, x * scale
