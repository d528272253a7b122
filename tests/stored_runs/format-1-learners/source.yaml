format_version: 1
name: stored
env:
  substrate: commons_harvest__open
  players: 2
  max_length: 10
network:
  hidden:
  - 3
algorithm:
  name: sac
  env_steps_per_update: 32
  minibatch_size: 32
  learning_rate: 0.003
  warmup: 20
  agent_steps_per_gradient: 16
  replay_size: 100
resources:
  runners: 0
  envs_per_runner: 2
  learners: 2
stop:
  env_steps: 64
report: false
