description: The fixed work on which speed is measured.
env: {substrate: clean_up, observations: [RGB]}
network: {hidden: [128, 128]}
algorithm: {env_steps_per_update: 4096, epochs: 2, minibatch_size: 1024}
resources: {runners: 2}
stop: {iterations: 11}
