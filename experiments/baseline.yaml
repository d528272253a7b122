description: One recipe for any substrate, with no bonuses and no bots. Set env.substrate.
env: {substrate: prisoners_dilemma_in_the_matrix__repeated}
network:
  normalize: true
  cells: 4
  # Without it, the high learning rate below leaves many units dead.
  layer_norm: true
  min_gru: true
  previous_action: true
  previous_reward: true
  sequence_length: 64
algorithm:
  env_steps_per_update: 8192
  # The games are so fast that new experience is cheaper than a second pass over the old.
  epochs: 1
  optimizer: muon
  minibatch_size: 4096
  learning_rate: {start: 4e-3, end: 1e-4, shape: cosine}
  entropy: {start: 0.02, end: 0.002}
  # The critic sees little of the world. Relying on it more, the players of clean_up stop cleaning.
  gae_lambda: 0.97
  normalize_rewards: true
  # Until a reward is found the advantages are noise, and scaled up they make the policy drift.
  advantage_floor: 0.3
  intrinsic_rewards:
    # This finds rewards that random play never does, as in cooking. It waits at first, because it
    # would lead players away from a reward that random play finds only seldom, as in clean_up.
    - name: rare_colours
      normalize: true
      weight: [[0, 0], [1M, 0], [1.1M, 0.05], [4M, 0.05], [5M, 0]]
      until_reward_density: 0.003
population:
  mix: {learner: 1, idle: 1, random: 1, noisy: 1, past: 1}
  share: 0
  window: 8
curriculum:
  # Selfish players never find a reward that one earns for another, and weak partners hide it.
  - name: together
    shaping: {altruism: 1}
    until:
      target: {metric: reward_density, at_least: 0.03}
      env_steps: 2M
      progress: 0.35
  - name: beside_others
    shaping: {altruism: 0.17}
    population: {share: 0.5}
stop: {env_steps: 10M}
