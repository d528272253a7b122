description: coins with IMPALA
env: coins
algorithm: impala
stop: {env_steps: 300k}
