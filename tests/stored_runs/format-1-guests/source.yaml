format_version: 1
name: stored
env:
  substrate: commons_harvest__open
  players: 3
  max_length: 10
network:
  hidden:
  - 3
  lstm: 3
  sequence_length: 4
algorithm:
  name: ppo
  env_steps_per_update: 32
  minibatch_size: 32
  learning_rate: 0.003
resources:
  runners: 1
  envs_per_runner: 2
stop:
  env_steps: 64
report: false
population:
  mix:
    learner: 1
    veteran: 2
    random: 1
  guests:
    veteran:
      run: /srv/marl/results/stored/veteran
