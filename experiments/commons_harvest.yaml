description: Seven players eat apples that grow back only near other apples.
env: {substrate: commons_harvest__open}
network: {normalize: true, shared_trunk: false}
algorithm: {env_steps_per_update: 1024, learning_rate: 1e-3, gamma: 0.9}
# Without this they learn to eat every apple at once, and earn half of what random players do.
shaping: {function: "harness.recipes.commons_harvest:spare_the_last_apples"}
stop: {env_steps: 100k}
