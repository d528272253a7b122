format_version: 1
name: stored
env:
  factory: stored_turns:Turns
network:
  hidden:
  - 3
  lstm: 3
  sequence_length: 4
  previous_action: true
algorithm:
  name: qmix
  env_steps_per_update: 32
  minibatch_size: 32
  learning_rate: 0.003
  warmup: 20
  agent_steps_per_gradient: 16
  replay_size: 100
  mixer_width: 2
  global_state: true
resources:
  runners: 1
  envs_per_runner: 2
stop:
  env_steps: 64
report: false
shaping:
  inequity:
    envy: 0.5
population:
  mix:
    learner: 3
    random: 1
