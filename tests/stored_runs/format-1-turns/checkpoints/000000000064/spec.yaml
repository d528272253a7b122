format_version: 1
name: stored
seed: 0
env:
  kind: custom
  factory: stored_turns:Turns
  args: {}
  parameters: {}
  find_masks: true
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
  lstm: 3
  sequence_length: 4
  agent_id: false
  previous_action: true
  normalize: false
  shared_trunk: true
  attention: 0
  action_masks: true
  action_scale: 1.0
algorithm:
  name: qmix
  env_steps_per_update: 32
  max_lag: 0
  minibatch_size: 32
  learning_rate: 0.003
  gamma: 0.99
  reward_scale: 1.0
  normalize_rewards: false
  intrinsic_rewards: []
  max_gradient_norm: 10.0
  precision: float32
  replay_size: 100
  warmup: 20
  agent_steps_per_gradient: 16.0
  n_step: 3
  tau: 0.005
  exploration:
    start: 1.0
    end: 0.05
    over: 50000
    unit: agent_steps
  mixer_width: 2
  global_state: true
shaping:
  inequity:
    envy: 0.5
    guilt: 0.0
    memory: 0.95
  bonuses: {}
population:
  mix:
    learner: 3.0
    random: 1.0
  guests: {}
  slots:
  - '*'
  min_learners: 1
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
  runner_threads: false
  learners: 0
  gpus: 0.0
  wait: 900.0
faults:
  max_restarts: 3
  within: 3600.0
  hang_timeout: 120.0
report: false
callbacks: []
python_path:
- /tmp/marl
