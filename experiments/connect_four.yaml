description: Two players take turns at PettingZoo's Connect Four, against their own past selves.
env: {factory: "pettingzoo.classic.connect_four_v3:env"}
network:
  kind: conv
  conv: [{filters: 64, kernel: 4}]
  hidden: [128]
algorithm:
  learning_rate: {start: 2e-3, end: 1e-4}
  entropy: {start: 0.02, end: 0}
  gamma: 0.8
  minibatch_size: 256
  epochs: 3
# Its early selves are nearly random. Without them as opponents, it forgets how to beat such play.
self_play: {save_every: 10k, window: 40, latest: 0, team_change: 2k}
resources: {envs_per_runner: 16}
stop: {env_steps: 400k}
