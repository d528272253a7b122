"""Simulators as RLlib `MultiAgentEnv`s. They work with stock RLlib as well as with the harness."""

import logging
import os

# RLlib imports TensorFlow and JAX wherever they are installed, at 8 s and 800 MB a process.
os.environ.setdefault("RLLIB_TEST_NO_TF_IMPORT", "1")
os.environ.setdefault("RLLIB_TEST_NO_JAX_IMPORT", "1")
# It then says so once for each of some fifty modules.
logging.getLogger("ray.rllib.utils.framework").addFilter(
    lambda record: not str(record.msg).startswith("Not importing")
)
