description: Seven players eat apples, which grow only while some of them clean the river.
env: {substrate: clean_up}
network: {agent_id: true, normalize: true, shared_trunk: false}
algorithm:
  env_steps_per_update: 1024
  learning_rate: {start: 6e-4, end: 1e-4}
shaping:
  # Random play earns nothing, as the river silts up. Dirt is scarce, so this cannot be farmed.
  bonuses: {player_cleaned: 1}
stop: {env_steps: 300k}
