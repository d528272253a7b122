description: Ten times the env steps and updates of clean_up, on a game that costs next to nothing.
env:
  factory: envs.probes:Memory
  args: {length: 200}
network: {hidden: [32], normalize: true, agent_id: true, shared_trunk: false}
algorithm: {env_steps_per_update: 1024}
resources: {envs_per_runner: 32}
checkpoints: {every: 10s}
stop: {env_steps: 3M}
