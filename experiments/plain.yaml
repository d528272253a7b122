description: PPO with an MLP and Adam, which `baseline` is measured against. Set env.substrate.
# The players are selfish. For DeepMind's prosocial setting, add --set shaping.sharing=1.
env: {substrate: prisoners_dilemma_in_the_matrix__repeated}
network: {normalize: true}
algorithm:
  env_steps_per_update: 8192
  # The games are so fast that new experience is cheaper than a second pass over the old.
  epochs: 1
  learning_rate: {start: 1e-3, end: 1e-4}
  entropy: {start: 0.02, end: 0.002}
  # The critic sees little of the world. Relying on it more, the players of clean_up stop cleaning.
  gae_lambda: 0.98
  normalize_rewards: true
  intrinsic_rewards:
    # This finds rewards that random play never does, as in cooking. It begins late, because it
    # would lead players away from a reward that random play finds only seldom, as in clean_up.
    - name: rare_colours
      normalize: true
      weight: [[0, 0], [1.5M, 0], [1.6M, 0.02], [5M, 0]]
      until_reward_density: 0.01
stop: {env_steps: 10M}
