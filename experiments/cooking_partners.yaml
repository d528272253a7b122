description: Cooking with a partner who may be idle or random
env: collaborative_cooking__cramped
population:
  mix: {learner: 2, idle: 1, random: 1}
network: {normalize: true, shared_trunk: false}
algorithm: {env_steps_per_update: 8000, minibatch_size: 512, epochs: 4, learning_rate: 1e-3, reward_scale: 0.1}
shaping: {bonuses: {item_dropped_into_pot: 3, cooked_food_collected_from_pot: 10}}
resources: {runners: 2, envs_per_runner: 4}
stop: {env_steps: 320k}
