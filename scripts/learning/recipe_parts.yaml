# What each variant changes in the experiment `suite`, or in the one that `exp` names.
baseline: {}
# All others have this smaller budget, so compare them with this one.
short: &short {stop.agent_steps: 30M}
no_cells: {<<: *short, network.cells: 0}
no_memory:
  <<: *short
  network.min_gru: false
  network.previous_action: false
  network.previous_reward: false
no_muon:
  <<: *short
  algorithm.optimizer: adam
  algorithm.minibatch_size: 1024
  algorithm.learning_rate: {start: 1e-3, end: 1e-4}
no_guards: {<<: *short, network.layer_norm: false, algorithm.advantage_floor: 0}
no_exploring: {<<: *short, algorithm.intrinsic_rewards: []}
no_partners: {<<: *short, curriculum.1.population.share: 0}
no_altruism: {<<: *short, curriculum.0.shaping.altruism: 0, curriculum.1.shaping.altruism: 0}
plain: {<<: *short, exp: plain}
