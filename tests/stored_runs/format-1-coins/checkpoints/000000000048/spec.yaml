format_version: 1
name: stored
description: Two players collect coins, and taking the other's colour costs the other dearly.
seed: 0
env:
  kind: meltingpot
  substrate: coins
  downsample: true
  deterministic: true
policies:
  sharing: shared
  frozen: []
  overrides: {}
network:
  kind: mlp
  conv: []
  encoder: harness.recipes.coins:OwnColour
  hidden:
  - 4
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
  name: ppo
  env_steps_per_update: 16
  max_lag: 0
  minibatch_size: 64
  learning_rate: 0.003
  gamma: 0.7
  reward_scale: 1.0
  max_gradient_norm: 0.5
  epochs: 3
  entropy: 0.02
  gae_lambda: 0.95
  value_weight: 0.5
  clip: 0.2
shaping:
  sharing: 1.0
  bonuses: {}
curriculum: []
stop:
  env_steps: 48
  policy_agent_steps: {}
  target: []
checkpoints:
  every: 60.0
  keep: 3
resources:
  runners: 0
  envs_per_runner: 1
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
