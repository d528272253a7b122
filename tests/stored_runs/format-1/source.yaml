format_version: 1
name: stored
env:
  factory: envs.probes:Identity
network:
  hidden:
  - 16
  lstm: 12
  sequence_length: 4
  normalize: true
  agent_id: true
  previous_action: true
algorithm:
  env_steps_per_update: 100
  minibatch_size: 50
  epochs: 4
  gamma: 0
  learning_rate:
    start: 0.01
    end: 0.005
curriculum:
- name: paid
  shaping:
    bonuses:
      scored: 1
  until:
    progress: 0.5
- name: plain
  shaping:
    bonuses:
      scored: 0
stop:
  env_steps: 1000
  plateau:
    patience_env_steps: 10k
