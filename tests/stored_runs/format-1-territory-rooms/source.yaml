format_version: 1
description: Nine players claim the walls of their rooms, and may break into each other's.
env:
  substrate: territory__rooms
population:
  mix:
    learner: 8
    idle: 1
network:
  normalize: true
  shared_trunk: true
  hidden:
  - 4
algorithm:
  learning_rate: 0.003
  entropy:
    start: 0.01
    end: 0.003
  gamma: 0.98
  env_steps_per_update: 16
  minibatch_size: 64
shaping:
  bonuses:
    destroyed_resource: -1
  function: harness.recipes.territory_rooms:FirstClaims
stop:
  env_steps: 48
resources:
  runners: 0
  envs_per_runner: 1
report: false
name: stored
