description: Two phases. One policy is paid to clean, then seven copies of it lose that pay.
env: {substrate: clean_up}
network: {agent_id: true, normalize: true, shared_trunk: false}
algorithm: {env_steps_per_update: 1024}
phases:
  - name: together
    shaping:
      bonuses: {player_cleaned: 1}
    stop:
      env_steps: 300k
      target: {metric: return_per_capita, at_least: 150}
  - name: apart
    policies: {sharing: independent}
    algorithm: {minibatch_size: 256, learning_rate: 1e-4}
    shaping:
      bonuses:
        player_cleaned: {start: 1, end: 0}
    stop: {env_steps: 50k}
