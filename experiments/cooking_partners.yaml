description: Cooking with a partner who may be idle or random
env: collaborative_cooking__cramped
population:
  mix: {learner: 2, idle: 1, random: 1}
shaping: {bonuses: {item_dropped_into_pot: 1, cooked_food_collected_from_pot: 2}}
stop: {env_steps: 1M}
