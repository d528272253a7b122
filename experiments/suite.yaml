description: The recipe `baseline` on every substrate. `evaluate` and `report` give one table.
extends: baseline
# To train only some, add a pattern: --set 'substrates=*_cooking__*'.
substrates: all
env: {substrate: null}
# A game for more than ten players ends at the second limit.
stop: {env_steps: 10M, agent_steps: 100M}
