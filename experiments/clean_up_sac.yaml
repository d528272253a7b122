description: clean_up with discrete SAC
env: clean_up
network: {normalize: true}
algorithm: {name: sac, agent_steps_per_gradient: 64, gamma: 0.95}
shaping: {bonuses: {player_cleaned: 1}}
stop: {env_steps: 50k}
