format_version: 1
name: stored
seed: 0
env:
  kind: meltingpot
  max_length: 10
  substrate: commons_harvest__open
  players: 2
  downsample: true
  deterministic: true
  engine: auto
policies:
  sharing: shared
  frozen: []
  overrides: {}
network:
  kind: mlp
  conv: []
  hidden:
  - 3
  activation: relu
  lstm: 0
  sequence_length: 32
  agent_id: false
  previous_action: false
  normalize: false
  shared_trunk: true
  attention: 0
  action_masks: true
  action_scale: 1.0
algorithm:
  name: poca
  env_steps_per_update: 32
  max_lag: 0
  minibatch_size: 32
  learning_rate: 0.003
  gamma: 0.99
  reward_scale: 1.0
  normalize_rewards: false
  intrinsic_rewards: []
  max_gradient_norm: 0.5
  precision: float32
  epochs: 2
  entropy: 0.01
  gae_lambda: 0.95
  value_weight: 0.5
  clip: 0.2
shaping:
  bonuses: {}
curriculum: []
stop:
  env_steps: 64
  policy_agent_steps: {}
  target: []
checkpoints:
  every: 60.0
  keep: 3
resources:
  runners: 1
  envs_per_runner: 2
  runner_threads: true
  learners: 0
  gpus: 0.0
  wait: 900.0
faults:
  max_restarts: 3
  within: 3600.0
  hang_timeout: 120.0
report: false
callbacks: []
python_path: []
