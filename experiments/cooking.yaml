description: Two cooks make tomato soup in a cramped kitchen.
env: {substrate: collaborative_cooking__cramped}
algorithm: {minibatch_size: 512}
shaping:
  # Only a delivered soup pays, after a chain of steps that random play hardly ever completes.
  bonuses:
    item_dropped_into_pot: {start: 1, end: 0}
    cooked_food_collected_from_pot: {start: 3, end: 0}
stop: {env_steps: 1M}
