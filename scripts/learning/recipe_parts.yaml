# What each variant changes in the experiment `suite`, or in the one that `exp` names.
baseline: {}
no_cells: {network.cells: 0}
no_memory: {network.min_gru: false, network.previous_action: false, network.previous_reward: false}
no_muon:
  algorithm.optimizer: adam
  algorithm.minibatch_size: 1024
  algorithm.learning_rate: {start: 1e-3, end: 1e-4}
no_guards: {network.layer_norm: false, algorithm.advantage_floor: 0}
no_exploring: {algorithm.intrinsic_rewards: []}
no_partners: {curriculum.1.population.share: 0}
no_altruism: {curriculum.0.shaping.altruism: 0, curriculum.1.shaping.altruism: 0}
plain: {exp: plain, stop.agent_steps: 30M}
