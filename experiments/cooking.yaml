description: Two cooks make tomato soup in a cramped kitchen. Often, one of them is idle.
# One pixel for each cell hardly shows what is in a pot or in a cook's hands.
env: {substrate: collaborative_cooking__cramped, downsample: false}
population: {mix: {learner: 1, idle: 1}}
network:
  kind: conv
  conv: [{filters: 16, kernel: 8, stride: 8}]
  shared_trunk: false
algorithm:
  # Whole episodes, as beginners soon fill every counter and can then do nothing.
  env_steps_per_update: 8000
  minibatch_size: 512
  epochs: 4
  learning_rate: 1e-3
  entropy: 0.02
  gamma: 0.98
  reward_scale: 0.1
shaping:
  # Only a delivered soup pays, after a chain of steps that random play hardly ever completes.
  bonuses: {item_dropped_into_pot: 3, cooked_food_collected_from_pot: 10}
resources: {runners: 2, envs_per_runner: 4}
stop: {env_steps: 640k}
