format_version: 1
name: stored
seed: 1
env:
  factory: tests.frozen_games:Signals
  args:
    actions: hybrid
    teams: 2
network:
  hidden:
  - 6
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
policies:
  sharing: by_team
self_play:
  save_every: 30
  window: 3
  team_change: 50
  sampling: priority
