description: Two phases. One policy learns to cooperate, then seven copies of it go their own ways.
env: {substrate: clean_up}
network: {agent_id: true}
algorithm: {env_steps_per_update: 1024}
phases:
  - name: together
    shaping:
      sharing: 0.7
      bonuses: {player_cleaned: 0.1}
    stop:
      env_steps: 300k
      target: {metric: return_per_capita, at_least: 150}
  - name: apart
    policies: {sharing: independent}
    algorithm: {minibatch_size: 256, learning_rate: 1e-4}
    shaping:
      sharing: {start: 0.7, end: 0}
    stop: {env_steps: 200k}
