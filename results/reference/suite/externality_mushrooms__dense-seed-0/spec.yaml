format_version: 2
name: suite
description: The recipe `baseline` on every substrate. `evaluate` and `report` give one table.
seed: 0
env:
  kind: meltingpot
  substrate: externality_mushrooms__dense
  downsample: true
  deterministic: true
  engine: auto
  device: auto
policies:
  sharing: shared
  frozen: []
  overrides: {}
network:
  kind: mlp
  conv: []
  cells: 4
  hidden:
  - 128
  - 128
  activation: relu
  layer_norm: true
  lstm: 0
  min_gru: true
  sequence_length: 64
  agent_id: false
  previous_action: true
  previous_reward: true
  normalize: true
  shared_trunk: true
  attention: 0
  action_masks: true
  action_scale: 1.0
algorithm:
  name: ppo
  env_steps_per_update: 8192
  max_lag: 0
  minibatch_size: 4096
  learning_rate:
    start: 0.004
    end: 0.0001
    over: 10000000
    shape: cosine
  optimizer: muon
  gamma: 0.99
  reward_scale: 1.0
  normalize_rewards: true
  intrinsic_rewards:
  - name: rare_colours
    weight:
      points:
      - - 0
        - 0.0
      - - 1000000
        - 0.0
      - - 1100000
        - 0.05
      - - 4000000
        - 0.05
      - - 5000000
        - 0.0
    until_reward_density: 0.003
    normalize: true
    learning_rate: 0.0003
    epochs: 1.0
    minibatch_size: 1024
    memory: 0.99
  max_gradient_norm: 0.5
  precision: float32
  epochs: 1
  entropy:
    start: 0.02
    end: 0.002
    over: 10000000
  gae_lambda: 0.97
  value_weight: 0.5
  advantage_floor: 0.3
  clip: 0.2
shaping:
  bonuses: {}
population:
  mix:
    learner: 1.0
    idle: 1.0
    random: 1.0
    noisy: 1.0
    past: 1.0
  guests: {}
  slots:
  - '*'
  min_learners: 1
  share: 0.0
  window: 8
curriculum:
- name: together
  parameters: {}
  shaping:
    altruism: 1.0
    bonuses: {}
  reset: false
  until:
    progress: 0.35
    env_steps: 2000000
    target:
      metric: reward_density
      over_episodes: 20
      at_least: 0.03
    min_episodes: 0
- name: beside_others
  parameters: {}
  shaping:
    altruism: 0.17
    bonuses: {}
  population:
    share: 0.5
  reset: false
stop:
  env_steps: 10000000
  agent_steps: 100000000
  policy_agent_steps: {}
  target: []
checkpoints:
  every: 60.0
resources:
  runners: 1
  envs_per_runner: 64
  runner_threads: true
  learners: 1
  threads: 1
  gpus: 0.0
  wait: 900.0
faults:
  max_restarts: 3
  within: 3600.0
  hang_timeout: 120.0
report: true
callbacks: []
python_path: []
