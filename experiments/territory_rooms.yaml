description: Nine players claim the walls of their rooms, and may break into each other's.
env: {substrate: territory__rooms}
shaping:
  # A claimed wall pays only much later.
  bonuses: {claimed_resource: {start: 0.1, end: 0}}
stop: {env_steps: 1M}
