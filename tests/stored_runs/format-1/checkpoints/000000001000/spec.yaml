format_version: 1
name: stored
seed: 0
env:
  kind: custom
  factory: envs.probes:Identity
  args: {}
  parameters: {}
policies:
  sharing: shared
  frozen: []
network:
  kind: mlp
  conv: []
  hidden:
  - 16
  activation: relu
  lstm: 12
  sequence_length: 4
  agent_id: true
  previous_action: true
  normalize: true
  shared_trunk: true
algorithm:
  name: ppo
  env_steps_per_update: 100
  epochs: 4
  minibatch_size: 50
  learning_rate:
    start: 0.01
    end: 0.005
    over: 1000
  entropy: 0.01
  gamma: 0.0
  gae_lambda: 0.95
  clip: 0.2
  value_weight: 0.5
  max_gradient_norm: 0.5
shaping:
  bonuses: {}
curriculum:
- name: paid
  parameters: {}
  shaping:
    bonuses:
      scored: 1.0
  until:
    progress: 0.5
    min_episodes: 0
- name: plain
  parameters: {}
  shaping:
    bonuses:
      scored: 0.0
stop:
  env_steps: 1000
  target: []
  plateau:
    metric: return_per_capita
    over_episodes: 20
    patience_env_steps: 10000
    min_change: 0.0
    goal: max
checkpoints:
  every: 60.0
  keep: 3
resources:
  runners: 2
  envs_per_runner: 1
  learners: 0
  gpus: 0.0
faults:
  max_restarts: 3
  within: 3600.0
  hang_timeout: 120.0
callbacks: []
python_path: []
