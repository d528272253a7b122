description: clean_up for longer, with players who share their apples and hold their fire.
env: {substrate: clean_up}
network: {agent_id: true, normalize: true, shared_trunk: false}
algorithm:
  learning_rate: {start: 6e-4, end: 5e-5}
  entropy: {start: 0.01, end: 0.002}
shaping:
  sharing: 0.5
  bonuses: {player_cleaned: 1, zap: -1}
stop: {env_steps: 400k}
