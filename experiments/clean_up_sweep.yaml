description: Optuna looks for clean_up's learning rate and entropy, and ASHA cuts trials that lag.
env: {substrate: clean_up}
network: {agent_id: true, normalize: true, shared_trunk: false}
algorithm: {env_steps_per_update: 1024}
shaping: {bonuses: {player_cleaned: 1}}
sweep:
  search: optuna
  trials: 6
  parameters:
    algorithm.learning_rate: {log_uniform: [1e-4, 3e-3]}
    algorithm.entropy: {log_uniform: [0.001, 0.05]}
  scheduler: {name: asha, env_steps: 20k}
stop: {env_steps: 60k}
