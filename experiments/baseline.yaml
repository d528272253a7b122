description: One recipe for any substrate, with no bonuses and no bots. Set env.substrate.
# The players are selfish. For DeepMind's prosocial setting, add --set shaping.sharing=1.
env: {substrate: prisoners_dilemma_in_the_matrix__repeated}
network: {normalize: true, cells: 4}
algorithm:
  env_steps_per_update: 8192
  # The games are so fast that new experience is cheaper than a second pass over the old.
  epochs: 1
  optimizer: muon
  minibatch_size: 2048
  learning_rate: {start: 2e-3, end: 1e-4, shape: cosine}
  entropy: {start: 0.02, end: 0.002}
  # The critic sees little of the world. Relying on it more, the players of clean_up stop cleaning.
  gae_lambda: 0.98
  normalize_rewards: true
  intrinsic_rewards:
    # This finds rewards that random play never does, as in cooking. It waits at first, because it
    # would lead players away from a reward that random play finds only seldom, as in clean_up.
    - name: rare_colours
      normalize: true
      weight: [[0, 0], [500k, 0], [600k, 0.05]]
      until_reward_density: 0.01
stop: {env_steps: 10M}
