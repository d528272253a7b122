description: Eight players collect tokens to cooperate or defect, then meet in prisoner's dilemmas.
env: {substrate: prisoners_dilemma_in_the_matrix__arena}
network: {kind: lstm, normalize: true}
shaping:
  # A meeting pays only players who hold tokens, which random play seldom brings about.
  bonuses: {collected_resource: {start: 0.1, end: 0}}
stop: {env_steps: 100k}
