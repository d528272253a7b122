format_version: 1
name: stored
seed: 1
env:
  factory: tests.frozen_games:Signals
  args:
    actions: hybrid
network:
  hidden:
  - 6
algorithm:
  name: ppo
  env_steps_per_update: 32
  minibatch_size: 24
  learning_rate: 0.03
resources:
  runners: 2
  envs_per_runner: 1
  learners: 1
stop:
  env_steps: 128
report: false
sweep:
  parameters:
    algorithm.entropy:
      log_uniform:
      - 0.001
      - 0.1
  trials: 2
  scheduler:
    name: pbt
    env_steps: 32
