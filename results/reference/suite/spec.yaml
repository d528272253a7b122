format_version: 2
env:
  substrate: null
network:
  normalize: true
  cells: 4
  layer_norm: true
  min_gru: true
  previous_action: true
  previous_reward: true
  sequence_length: 64
algorithm:
  env_steps_per_update: 8192
  epochs: 1
  optimizer: muon
  minibatch_size: 4096
  learning_rate:
    start: 0.004
    end: 0.0001
    shape: cosine
  entropy:
    start: 0.02
    end: 0.002
  gae_lambda: 0.97
  normalize_rewards: true
  advantage_floor: 0.3
  intrinsic_rewards:
  - name: rare_colours
    normalize: true
    weight:
    - - 0
      - 0
    - - 1M
      - 0
    - - 1.1M
      - 0.05
    - - 4M
      - 0.05
    - - 5M
      - 0
    until_reward_density: 0.003
population:
  mix:
    learner: 1
    idle: 1
    random: 1
    noisy: 1
    past: 1
  share: 0
  window: 8
curriculum:
- name: together
  shaping:
    altruism: 1
  until:
    target:
      metric: reward_density
      at_least: 0.03
    env_steps: 2M
    progress: 0.35
- name: beside_others
  shaping:
    altruism: 0.17
  population:
    share: 0.5
stop:
  env_steps: 10M
  agent_steps: 100M
name: suite
description: The recipe `baseline` on every substrate. `evaluate` and `report` give one table.
substrates:
- clean_up
- commons_harvest__open
- coop_mining
- paintball__king_of_the_hill
- allelopathic_harvest__open
- bach_or_stravinsky_in_the_matrix__arena
- collaborative_cooking__figure_eight
- externality_mushrooms__dense
- collaborative_cooking__crowded
- coins
- prisoners_dilemma_in_the_matrix__repeated
- stag_hunt_in_the_matrix__repeated
- running_with_scissors_in_the_matrix__repeated
- collaborative_cooking__cramped
- collaborative_cooking__ring
- bach_or_stravinsky_in_the_matrix__repeated
- boat_race__eight_races
- chemistry__three_metabolic_cycles
- chemistry__three_metabolic_cycles_with_plentiful_distractors
- chemistry__two_metabolic_cycles
- chemistry__two_metabolic_cycles_with_distractors
- chicken_in_the_matrix__arena
- chicken_in_the_matrix__repeated
- collaborative_cooking__asymmetric
- collaborative_cooking__circuit
- collaborative_cooking__forced
- commons_harvest__closed
- commons_harvest__partnership
- daycare
- factory_commons__either_or
- fruit_market__concentric_rivers
- gift_refinements
- hidden_agenda
- paintball__capture_the_flag
- prisoners_dilemma_in_the_matrix__arena
- pure_coordination_in_the_matrix__arena
- pure_coordination_in_the_matrix__repeated
- rationalizable_coordination_in_the_matrix__arena
- rationalizable_coordination_in_the_matrix__repeated
- running_with_scissors_in_the_matrix__arena
- running_with_scissors_in_the_matrix__one_shot
- stag_hunt_in_the_matrix__arena
