# The works of unity_benchmark.py: a stand-in player, and its behaviour's block in an ML-Agents file.
# ppo and sac have the settings with which Unity trains 3DBall.
ppo:
  player: balance
  trainer_type: ppo
  max_steps: 144000
  time_horizon: 1000
  hyperparameters: {batch_size: 64, buffer_size: 12000, beta: 0.001, lambd: 0.99}
  network_settings: {normalize: true}
sac:
  player: balance
  trainer_type: sac
  max_steps: 36000
  time_horizon: 1000
  hyperparameters: {batch_size: 64, buffer_size: 200000, steps_per_update: 10, init_entcoef: 0.5}
  network_settings: {normalize: true, hidden_units: 64}
poca:
  player: rescue
  trainer_type: poca
  max_steps: 24000
  hyperparameters: {batch_size: 256, buffer_size: 2048, learning_rate: 0.001}
curiosity:
  player: lock
  trainer_type: ppo
  max_steps: 80000
  hyperparameters: {batch_size: 128, buffer_size: 1024, learning_rate: 0.001}
  reward_signals:
    extrinsic: {strength: 10}
    curiosity: {strength: 0.05, gamma: 0.9}
imitation:
  player: lock
  trainer_type: ppo
  max_steps: 30000
  hyperparameters: {batch_size: 128, buffer_size: 1024, learning_rate: 0.001}
  reward_signals:
    extrinsic: {strength: 10}
    gail: {strength: 0.1, gamma: 0.9, use_actions: true, demo_path: expert.demo}
  behavioral_cloning: {demo_path: expert.demo, strength: 0.5}
