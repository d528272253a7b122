format_version: 1
name: stored
seed: 0
env:
  kind: unity
  path: /srv/marl/builds/Duel.x86_64
  args: []
  behaviours:
  - '*'
  parameters: {}
  side_channels: []
  editor_port: 5004
  no_graphics_monitor: false
  timeout: 60.0
  num_areas: 1
  no_graphics: false
  width: 84
  height: 84
  quality_level: 5
  time_scale: 20.0
  target_frame_rate: -1
  capture_frame_rate: 60
policies:
  sharing: by_role
  frozen: []
  overrides: {}
network:
  kind: unity
  conv:
  - filters: 16
    kernel: 8
    stride: 4
    residual_blocks: 0
  - filters: 32
    kernel: 4
    stride: 2
    residual_blocks: 0
  hidden:
  - 6
  activation: swish
  lstm: 0
  sequence_length: 32
  agent_id: false
  previous_action: false
  normalize: true
  shared_trunk: false
  attention: 64
  action_masks: true
  action_scale: 0.3333333333333333
algorithm:
  name: ppo
  agent_steps_per_update: 96
  max_lag: 0
  minibatch_size: 48
  learning_rate: 0.01
  gamma: 0.99
  reward_scale: 1.0
  max_gradient_norm: 0.5
  epochs: 2
  entropy: 0.01
  gae_lambda: 0.95
  value_weight: 0.5
  clip: 0.2
shaping:
  bonuses: {}
curriculum: []
stop:
  env_steps: 18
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
