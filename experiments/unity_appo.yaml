description: Any Unity game, which plays on while the learner learns
env: unity
network: {normalize: true}
algorithm: {name: appo, epochs: 3, minibatch_size: 256, learning_rate: 3e-4, entropy: 0.005}
resources: {runners: 1}
stop: {policy_agent_steps: 500k}
