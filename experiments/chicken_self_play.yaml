description: A game of chicken against a pool of past selves
env: chicken_in_the_matrix__repeated
network: {normalize: true, shared_trunk: false}
algorithm: {minibatch_size: 256, learning_rate: 1e-3, gamma: 0.95}
self_play: {sampling: priority, save_every: 20k}
shaping:
  # A meeting pays only players who hold tokens, and random players seldom meet.
  bonuses: {collected_resource: {start: 0.1, end: 0, over: 100k}, interaction: {start: 2, end: 0}}
stop: {env_steps: 300k}
