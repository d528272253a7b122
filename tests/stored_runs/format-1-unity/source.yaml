format_version: 1
env:
  path: /srv/marl/builds/Duel.x86_64
network:
  hidden:
  - 6
  normalize: true
algorithm:
  agent_steps_per_update: 96
  minibatch_size: 48
  learning_rate: 0.01
stop:
  env_steps: 18
report: false
name: stored
