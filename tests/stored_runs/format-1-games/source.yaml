format_version: 1
name: stored
env:
  substrate: commons_harvest__open
  players: 2
  max_length: 10
network:
  hidden:
  - 3
  lstm: 3
  sequence_length: 4
  normalize: true
algorithm:
  name: ppo
  env_steps_per_update: 32
  minibatch_size: 32
  learning_rate: 0.003
resources:
  runners: 2
  envs_per_runner: 1
stop:
  env_steps: 64
report: false
curriculum:
- name: paid
  shaping:
    sharing: 1
  until:
    env_steps: 32
- name: plain
