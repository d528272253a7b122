description: Sixteen players with two tastes plant and eat berries that crowd each other out.
env: {substrate: allelopathic_harvest__open}
policies: {sharing: by_role}
algorithm: {env_steps_per_update: 1024, minibatch_size: 2048}
stop: {env_steps: 2M}
