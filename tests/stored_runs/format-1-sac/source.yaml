format_version: 1
name: stored
seed: 1
env:
  factory: tests.frozen_games:Signals
  args:
    actions: hybrid
    senses:
    - action_mask
network:
  hidden:
  - 6
algorithm:
  name: sac
  env_steps_per_update: 32
  minibatch_size: 24
  learning_rate: 0.003
  warmup: 40
  agent_steps_per_gradient: 16
  replay_size: 150
resources:
  runners: 2
  envs_per_runner: 1
  learners: 1
stop:
  env_steps: 96
report: false
