format_version: 1
name: stored
seed: 1
env:
  factory: tests.frozen_games:Signals
  args:
    actions: hybrid
    senses:
    - picture
    - entities
network:
  hidden:
  - 6
  kind: conv
  conv:
  - filters: 2
    kernel: 2
    stride: 1
  - filters: 2
    kernel: 3
    stride: 2
    residual_blocks: 1
  attention: 4
algorithm:
  name: ppo
  env_steps_per_update: 32
  minibatch_size: 24
  learning_rate: 0.003
resources:
  runners: 2
  envs_per_runner: 1
  learners: 1
stop:
  env_steps: 96
report: false
