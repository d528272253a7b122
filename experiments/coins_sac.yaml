description: coins with discrete SAC
env: coins
algorithm: sac
stop: {env_steps: 300k}
