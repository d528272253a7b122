description: A zero-sum game against a pool of past selves
env: running_with_scissors_in_the_matrix__repeated
self_play: {sampling: priority, save_every: 50k}
stop: {env_steps: 1M}
