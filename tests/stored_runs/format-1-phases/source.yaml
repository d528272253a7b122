format_version: 1
name: stored
phases:
- name: together
  seed: 1
  env:
    factory: tests.frozen_games:Signals
    args:
      actions: hybrid
  network:
    hidden:
    - 6
  algorithm:
    name: ppo
    env_steps_per_update: 32
    minibatch_size: 24
    learning_rate: 0.003
  resources:
    runners: 2
    envs_per_runner: 1
    learners: 1
  stop:
    env_steps: 32
  report: false
- name: apart
  seed: 1
  env:
    factory: tests.frozen_games:Signals
    args:
      actions: hybrid
  network:
    hidden:
    - 6
  algorithm:
    name: ppo
    env_steps_per_update: 32
    minibatch_size: 24
    learning_rate: 0.003
  resources:
    runners: 2
    envs_per_runner: 1
    learners: 1
  stop:
    env_steps: 96
  report: false
  policies:
    sharing: independent
  curriculum:
  - name: short
    parameters:
      length: 4
    shaping:
      bonuses:
        scored: 0.5
    until:
      target:
        at_least: -99
        over_episodes: 6
  - name: longer
    parameters:
      length:
        uniform:
        - 5
        - 9
    until:
      target:
        at_least: 99
        over_episodes: 6
  - name: long
    parameters:
      length: 12
