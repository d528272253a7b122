format_version: 1
name: stored
env:
  factory: envs.probes:Identity
network:
  hidden:
  - 3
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
seeds: 2
