format_version: 1
name: stored
seed: 1
env:
  kind: custom
  factory: tests.frozen_games:Signals
  args:
    actions: branches
  parameters: {}
policies:
  sharing: shared
  frozen: []
  overrides: {}
network:
  kind: mlp
  conv: []
  hidden:
  - 6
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
  name: dqn
  env_steps_per_update: 32
  max_lag: 0
  minibatch_size: 24
  learning_rate: 0.03
  gamma: 0.3
  reward_scale: 1.0
  max_gradient_norm: 10.0
  replay_size: 150
  warmup: 40
  agent_steps_per_gradient: 2.0
  n_step: 3
  tau: 0.005
  exploration:
    start: 1.0
    end: 0.05
    over: 50000
    unit: agent_steps
shaping:
  bonuses: {}
curriculum: []
stop:
  env_steps: 96
  policy_agent_steps: {}
  target: []
checkpoints:
  every: 60.0
  keep: 3
resources:
  runners: 2
  envs_per_runner: 1
  learners: 1
  gpus: 0.0
  wait: 900.0
faults:
  max_restarts: 3
  within: 3600.0
  hang_timeout: 120.0
report: false
callbacks: []
python_path: []
