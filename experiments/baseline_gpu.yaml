description: The recipe `baseline` on a GPU, with ten times the budget. Set env.substrate.
# Updates and minibatches are eight times as large, and each game's rollout is as long. Untuned.
extends: baseline
env: {device: cuda}
algorithm:
  env_steps_per_update: 65536
  minibatch_size: 16384
  precision: bfloat16
  intrinsic_rewards:
    - name: rare_colours
      normalize: true
      weight: [[0, 0], [5M, 0], [6M, 0.05]]
      until_reward_density: 0.01
resources: {gpus: 1, runners: 1, envs_per_runner: 512}
stop: {env_steps: 100M}
