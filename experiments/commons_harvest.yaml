description: Seven players eat apples that grow back only near other apples.
env: {substrate: commons_harvest__open}
stop: {env_steps: 1M}
