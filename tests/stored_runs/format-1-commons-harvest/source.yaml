format_version: 1
description: Seven players eat apples that grow back only near other apples.
env:
  substrate: commons_harvest__open
network:
  normalize: true
  shared_trunk: true
  hidden:
  - 4
algorithm:
  env_steps_per_update: 16
  learning_rate: 0.003
  gamma: 0.9
  minibatch_size: 64
shaping:
  function: harness.recipes.commons_harvest:spare_the_last_apples
stop:
  env_steps: 48
resources:
  runners: 0
  envs_per_runner: 1
report: false
name: stored
