description: Any Unity game, in the Editor or with --env BUILD
env: unity
network: {normalize: true}
algorithm: {epochs: 3, minibatch_size: 256, learning_rate: 3e-4, entropy: 0.005}
stop: {policy_agent_steps: 500k}
