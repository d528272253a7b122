description: The work of `benchmark` in updates and minibatches that are large enough for many cores.
env: {substrate: clean_up, observations: [RGB]}
network: {hidden: [128, 128]}
algorithm: {env_steps_per_update: 65536, epochs: 2, minibatch_size: 16384}
stop: {iterations: 128}
