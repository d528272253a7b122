# What each part changes in the experiment `plain`. A later part overrides an earlier one.
# The experiment `baseline` is cells+muon+exploring.
plain: {}
cells: {network.cells: 4}
memory: {network.min_gru: true, network.previous_action: true, network.previous_reward: true}
muon:
  algorithm.optimizer: muon
  algorithm.minibatch_size: 2048
  algorithm.learning_rate: {start: 2e-3, end: 1e-4, shape: cosine}
partners:
  population: {mix: {idle: 1, random: 1, noisy: 1}, share: 0}
  curriculum:
    - {name: alone, until: {target: {metric: reward_density, at_least: 0.005}}}
    - {name: beside_others, population: {share: 0.5}}
exploring:
  algorithm.intrinsic_rewards:
    - name: rare_colours
      normalize: true
      weight: [[0, 0], [500k, 0], [600k, 0.05]]
      until_reward_density: 0.01
prosocial: {shaping.sharing: 1}
preferences: {shaping.svo: {uniform: [0, 60]}}
alignment: {algorithm.name: advantage_alignment}
