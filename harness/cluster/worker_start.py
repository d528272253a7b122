"""Each worker of a private Ray imports this first, to load torch and RLlib a second sooner."""

import gc
import importlib

# These imports make a million lasting objects, which the collector would walk again and again.
gc.disable()
try:
    importlib.import_module("harness.training.rllib.env_runner")
finally:
    gc.freeze()
    gc.enable()
