description: Two players collect coins, and taking the other's colour costs the other dearly.
env: {substrate: coins}
network: {encoder: "harness.recipes.coins:OwnColour"}
algorithm: {minibatch_size: 256, epochs: 3, learning_rate: 1e-3, gamma: 0.7, entropy: 0.02}
# Selfish players take every coin, and then earn no more than random ones.
shaping: {sharing: 1}
resources: {runners: 2, envs_per_runner: 4}
stop: {env_steps: 200k}
