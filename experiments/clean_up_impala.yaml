description: clean_up with IMPALA
env: clean_up
network: {normalize: true}
algorithm: {name: impala, learning_rate: 1e-3}
shaping: {bonuses: {player_cleaned: 1}}
stop: {env_steps: 50k}
