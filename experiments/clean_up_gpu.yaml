description: The experiment `clean_up` in sizes that suit a GPU, on which its games play too.
extends: clean_up
env: {device: cuda}
# With these, a prototype on an H100 returned 250 soonest. More games did not learn sooner.
network: {shared_trunk: true}
algorithm:
  env_steps_per_update: 16384
  epochs: 2
  minibatch_size: 8192
  learning_rate: 1e-3
  precision: bfloat16
resources: {gpus: 1, runners: 1, envs_per_runner: 1024}
stop: {env_steps: 20M}
