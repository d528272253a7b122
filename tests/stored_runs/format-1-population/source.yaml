format_version: 1
name: stored
seed: 1
env:
  factory: tests.frozen_games:Signals
  args:
    actions: hybrid
    players: 3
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
population:
  mix:
    learner: 3
    veteran: 2
    random: 1
    idle: 1
  guests:
    veteran:
      run: /srv/marl/results/stored/format-1-earlier
