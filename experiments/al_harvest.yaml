description: Sixteen players with two tastes plant and eat berries that crowd each other out.
env: {substrate: allelopathic_harvest__open}
policies: {sharing: by_role}
network: {normalize: true, shared_trunk: false}
algorithm: {env_steps_per_update: 1024, learning_rate: 1e-3, gamma: 0.95}
shaping:
  # Random players replant every berry before it is ripe, and zap each other.
  bonuses: {replanting: {start: -0.1, end: 0}, zap: -1}
stop: {env_steps: 40k}
