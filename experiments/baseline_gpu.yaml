description: The recipe `baseline` on a GPU, with ten times the budget. Set env.substrate.
# Updates and minibatches are eight times as large, and each game's rollout is as long. Untuned.
extends: baseline
env: {device: cuda}
algorithm:
  env_steps_per_update: 65536
  minibatch_size: 32768
  precision: bfloat16
  intrinsic_rewards:
    - name: rare_colours
      normalize: true
      weight: [[0, 0], [10M, 0], [11M, 0.05], [40M, 0.05], [50M, 0]]
      until_reward_density: 0.003
population: {save_every: 10M}
curriculum:
  - name: together
    shaping: {altruism: 1}
    until:
      target: {metric: reward_density, at_least: 0.03}
      progress: 0.2
  - name: beside_others
    shaping: {altruism: 0.17}
    population: {share: 0.5}
resources: {gpus: 1, runners: 1, envs_per_runner: 512}
stop: {env_steps: 100M}
