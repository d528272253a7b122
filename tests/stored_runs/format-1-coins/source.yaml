format_version: 1
description: Two players collect coins, and taking the other's colour costs the other dearly.
env:
  substrate: coins
network:
  encoder: harness.recipes.coins:OwnColour
  hidden:
  - 4
  shared_trunk: true
algorithm:
  minibatch_size: 64
  epochs: 3
  learning_rate: 0.003
  gamma: 0.7
  entropy: 0.02
  env_steps_per_update: 16
shaping:
  sharing: 1
resources:
  runners: 0
  envs_per_runner: 1
stop:
  env_steps: 48
report: false
name: stored
