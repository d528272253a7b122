description: A network, a reward function and a callback from own_parts.py
env: coins
network: {encoder: "own_parts:Pooled", encoder_args: {filters: 16}}
shaping: {function: "own_parts:capped"}
callbacks: own_parts:BestPlayer
stop: {env_steps: 100k}
