description: Nine players claim the walls of their rooms, and may break into each other's.
env: {substrate: territory__rooms}
# So that they learn to claim the walls of an empty room too.
population: {mix: {learner: 8, idle: 1}}
network: {normalize: true, shared_trunk: false}
algorithm:
  learning_rate: {start: 1e-3, end: 2e-4}
  entropy: {start: 0.01, end: 0.003}
  gamma: 0.98
shaping:
  bonuses: {destroyed_resource: -1}
  function: harness.recipes.territory_rooms:FirstClaims
stop: {env_steps: 200k}
