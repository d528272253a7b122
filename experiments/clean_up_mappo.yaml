description: clean_up with a central critic and a common reward
env: clean_up
network: {normalize: true}
algorithm: {name: mappo, env_steps_per_update: 1024, learning_rate: 1e-3}
shaping: {sharing: 0.5, bonuses: {player_cleaned: 1}}
stop: {env_steps: 80k}
