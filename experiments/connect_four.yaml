description: Two players take turns at PettingZoo's Connect Four, against their own past selves.
env: {factory: "pettingzoo.classic.connect_four_v3:env"}
network: {hidden: [256, 128]}
algorithm: {learning_rate: {start: 1e-3, end: 1e-4}, gamma: 0.9, minibatch_size: 256, epochs: 3}
self_play: {save_every: 10k, team_change: 2k}
resources: {envs_per_runner: 16}
stop: {env_steps: 300k}
