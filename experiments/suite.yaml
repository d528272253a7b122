description: The recipe `baseline` on every substrate. `evaluate` and `report` give one table.
extends: baseline
# To train only some, add a pattern: --set 'substrates=*_cooking__*'.
substrates: all
env: {substrate: null}
# With its last update, no run has more than 100M agent steps.
stop: {env_steps: 10M, agent_steps: 99.5M}
