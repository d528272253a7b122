description: clean_up with DQN
env: clean_up
network: {normalize: true}
algorithm: {name: dqn, agent_steps_per_gradient: 64, gamma: 0.95}
shaping: {bonuses: {player_cleaned: 1}}
stop: {env_steps: 100k}
