description: Seven players eat apples, which grow only while some of them clean the river.
env: {substrate: clean_up}
network: {agent_id: true}
algorithm: {env_steps_per_update: 1024, learning_rate: 1e-3}
shaping:
  sharing: 0.7
  bonuses: {player_cleaned: 0.1}
stop: {env_steps: 500k}
