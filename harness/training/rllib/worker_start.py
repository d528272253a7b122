"""Each worker of a private Ray imports this first, to load torch and RLlib a second sooner."""

import gc

# These imports make a million lasting objects, which the collector would walk again and again.
gc.disable()
try:
    import harness.training.rllib.algorithm  # noqa: F401
finally:
    gc.freeze()
    gc.enable()
