description: coins with DQN
env: coins
algorithm: dqn
stop: {env_steps: 300k}
