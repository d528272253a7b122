description: Two players collect coins, and taking the other's colour costs the other dearly.
env: {substrate: coins}
policies: {sharing: independent}
algorithm: {minibatch_size: 512}
stop: {env_steps: 1M}
