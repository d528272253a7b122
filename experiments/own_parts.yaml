description: A network, a reward function and a callback from own_parts.py
env: clean_up
network: {encoder: "own_parts:Pooled", encoder_args: {filters: 16}}
algorithm: {env_steps_per_update: 1024, learning_rate: 1e-3}
shaping: {bonuses: {player_cleaned: 1}, function: "own_parts:capped"}
callbacks: own_parts:BestPlayer
stop: {env_steps: 80k}
