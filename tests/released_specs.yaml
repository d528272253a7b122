# Every spec key of release 0.1.0, for test_released_surface.py. Add to this file; never edit it.
#
# A case is a dry run of a small spec with the top-level keys of `given`. The resolved spec must
# contain `resolved`, in which null means that the key has no value. A case without `resolved`
# must come back as it was given. $RUN is a finished run, and $BUILD a Unity build.

defaults:
  given: {}
  resolved:
    format_version: 2
    name: case
    description: null
    seed: 0
    seeds: null
    sweep: null
    env: {kind: custom, factory: "envs.probes:Identity", args: {}, parameters: {}}
    policies: {sharing: shared, frozen: [], overrides: {}}
    network:
      kind: mlp
      conv: []
      encoder: null
      encoder_args: null
      hidden: [128, 128]
      activation: relu
      lstm: 0
      sequence_length: 32
      agent_id: false
      previous_action: false
      normalize: false
      shared_trunk: true
      attention: 0
      action_masks: true
      action_scale: 1
    algorithm: &ppo
      <<: &policy_gradient
        name: ppo
        env_steps_per_update: 2048
        agent_steps_per_update: null
        max_lag: 0
        minibatch_size: 1024
        learning_rate: 0.0005
        gamma: 0.99
        reward_scale: 1
        max_gradient_norm: 0.5
        epochs: 2
        entropy: 0.01
        gae_lambda: 0.95
        horizon: null
        value_weight: 0.5
      clip: 0.2
    shaping: {sharing: null, svo: null, inequity: null, bonuses: {}, function: null}
    self_play: null
    population: null
    curriculum: []
    stop:
      env_steps: 100000
      agent_steps: null
      episodes: null
      iterations: null
      time: null
      policy_agent_steps: {}
      target: []
      plateau: null
    checkpoints: {every: 60, every_env_steps: null, every_agent_steps: null, keep: null}
    resources: {runners: 2, envs_per_runner: 1, learners: 1, gpus: 0, concurrent_runs: null, wait: 900}
    faults: {max_restarts: 3, within: 3600, hang_timeout: 120}
    evaluation: null
    wandb: null
    report: true
    init_from: null
    inference: null
    callbacks: []
    python_path: []

defaults of optional blocks:
  given:
    wandb: true
    init_from: $RUN
    evaluation: {every_env_steps: 500}
    population: {mix: {learner: 1, old: 1}, guests: {old: $RUN}}
    network: {hidden: 32}
    shaping: {inequity: {}}
    curriculum: [{name: first, until: {progress: 0.5}}, {name: second}]
    stop: {env_steps: 100000, target: {at_least: 5}, plateau: {patience_env_steps: 900}}
  resolved:
    wandb: {enabled: true, project: null, entity: null, group: null, tags: []}
    init_from: {run: $RUN, weights: latest, policies: null, partial: false}
    evaluation: {episodes: 10, scenarios: [own], greedy: false, video: false, bots: null, max_length: 100000}
    population: {guests: {old: {run: $RUN, policy: null, weights: latest}}, slots: ["*"], min_learners: 1}
    shaping: {inequity: {envy: 0, guilt: 0, memory: 0.95}}
    curriculum:
      - {parameters: {}, reset: false, until: {env_steps: null, target: null, min_episodes: 0, policy: null}}
      - {until: null}
    stop:
      target: [{metric: return_per_capita, over_episodes: 20, policy: null, at_most: null}]
      plateau: {metric: return_per_capita, over_episodes: 20, policy: null, min_change: 0, goal: max}

defaults of self-play:
  given: {self_play: true}
  resolved:
    self_play:
      policies: ["*"]
      save_every: 20000
      window: 10
      latest: 0.5
      sampling: uniform
      swap_every: 0
      team_change: 100000
      initial_elo: 1200
      elo_k: 16

defaults of mappo: {given: {algorithm: mappo}, resolved: {algorithm: {<<: *ppo, name: mappo}}}
defaults of appo: {given: {algorithm: appo}, resolved: {algorithm: {<<: *ppo, name: appo, max_lag: 2}}}
defaults of impala:
  given: {algorithm: impala}
  resolved:
    algorithm: {<<: *policy_gradient, name: impala, max_lag: 2, epochs: 1, gae_lambda: 1, env_steps_per_update: 256}
defaults of dqn:
  given: {algorithm: dqn}
  resolved:
    algorithm:
      <<: &replay
        env_steps_per_update: 256
        agent_steps_per_update: null
        max_lag: 0
        minibatch_size: 128
        learning_rate: 0.0005
        gamma: 0.99
        reward_scale: 1
        max_gradient_norm: 10
        replay_size: 200000
        warmup: 1000
        agent_steps_per_gradient: 16
        tau: 0.005
      name: dqn
      n_step: 3
      exploration: {start: 1, end: 0.05, over: 50000, unit: agent_steps}
defaults of sac:
  given: {algorithm: sac}
  resolved: {algorithm: {<<: *replay, name: sac, n_step: 1, temperature: 0.2}}

defaults of lstm: {given: {network: lstm}, resolved: {network: {kind: lstm, hidden: [128], lstm: 128}}}
defaults of meltingpot and conv:
  given: {env: coins, network: conv}
  resolved:
    env: {kind: meltingpot, substrate: coins, roles: null, observations: null, downsample: true, deterministic: true}
    network:
      kind: conv
      hidden: [128]
      conv:
        - {filters: 16, kernel: 3, stride: 1, residual_blocks: 0}
        - {filters: 32, kernel: 3, stride: 2, residual_blocks: 0}
defaults of deepmind:
  given: {env: {substrate: coins, downsample: false}, network: deepmind}
  resolved:
    network:
      kind: deepmind
      conv: [{filters: 16, kernel: 8, stride: 8}, {filters: 32, kernel: 4, stride: 1}]
      hidden: [64, 64]
      lstm: 128
      previous_action: true
defaults of unity:
  given: {env: unity, self_play: true}
  resolved:
    env:
      kind: unity
      path: null
      args: []
      behaviours: ["*"]
      parameters: {}
      side_channels: []
      base_port: null
      editor_port: 5004
      no_graphics_monitor: false
      timeout: 60
      num_areas: 1
      no_graphics: false
      width: 84
      height: 84
      quality_level: 5
      time_scale: 20
      target_frame_rate: -1
      capture_frame_rate: 60
    policies: {sharing: by_role}
    network:
      kind: unity
      conv: [{filters: 16, kernel: 8, stride: 4}, {filters: 32, kernel: 4, stride: 2}]
      hidden: [128, 128]
      activation: swish
      attention: 64
      shared_trunk: false
      action_scale: 0.3333333333333333
    algorithm: {env_steps_per_update: null, agent_steps_per_update: 10240}
    resources: {runners: 0}
    self_play: {swap_every: 2000}

forms of values:
  given:
    seed: 1_000
    stop: {env_steps: 2M, agent_steps: 1e7, episodes: 5k, time: 1h30m, policy_agent_steps: 1.0e6}
    algorithm: {learning_rate: {start: 1e-3, end: 0}, entropy: [[0, 1], [100k, 0]]}
    policies: independent
    callbacks: tests.test_released_surface:Inspector
  resolved:
    seed: 1000
    stop: {env_steps: 2000000, agent_steps: 10000000, episodes: 5000, time: 5400, policy_agent_steps: {"*": 1000000}}
    algorithm: {learning_rate: {start: 0.001, end: 0, over: 2000000}, entropy: {points: [[0, 1], [100000, 0]]}}
    policies: {sharing: independent}
    callbacks: ["tests.test_released_surface:Inspector"]

a spec of the first format:
  given: {format_version: 1}
  resolved: {format_version: 2}

keys of a run:
  given:
    name: other
    description: Free text
    seed: 3
    report: false
    python_path: [$RUN]
    policies:
      sharing: {agent_0: leader, "*": rest}
      frozen: [rest]
      overrides: {leader: {network: {hidden: [8]}, algorithm: {gamma: 0.5}, shaping: {svo: 10}}}
    network:
      hidden: [32]
      activation: tanh
      lstm: 8
      sequence_length: 4
      agent_id: true
      previous_action: true
      normalize: true
      shared_trunk: false
      action_masks: false
      action_scale: 0.5
    shaping:
      sharing: 0.5
      svo: 45
      inequity: {envy: 5, guilt: 0.05, memory: 0.9}
      bonuses: {scored: {start: 1, end: 0, over: 500, unit: agent_steps}}
      function: tests.test_released_surface:Doubling
    stop:
      env_steps: 100000
      agent_steps: 200000
      episodes: 3000
      iterations: 400
      time: 50
      policy_agent_steps: {leader: 6000}
      target:
        - {metric: total_return, over_episodes: 5, policy: leader, at_least: 1, at_most: 2}
        - {metric: shaped_return_per_capita, at_least: 1}
        - {metric: length, at_least: 1}
        - {metric: behaviour/scored, at_least: 1}
        - {metric: social/efficiency, at_least: 1}
        - {metric: social/equality, at_least: 1}
        - {metric: social/sustainability, at_least: 1}
      plateau: {metric: length, over_episodes: 5, policy: leader, patience_env_steps: 900, min_change: 1, goal: min}
    checkpoints: {every: 5, every_env_steps: 600, every_agent_steps: 700, keep: 8}
    resources: {runners: 1, envs_per_runner: 2, learners: 1, gpus: 0.5, concurrent_runs: 1, wait: 5}
    faults: {max_restarts: 1, within: 20, hang_timeout: 30}
    evaluation: {every_env_steps: 500, episodes: 2, scenarios: [own], greedy: true, max_length: 7}
    wandb: {enabled: false, project: p, entity: e, group: g, tags: [t]}
    init_from: {run: $RUN, weights: best, policies: {rest: shared}, partial: true}

keys of inference:
  given: {inference: greedy, init_from: {run: $RUN}, network: {hidden: [32]}}
keys of an encoder:
  given: {network: {encoder: "tests.test_released_surface:Encoder", encoder_args: {features: 3}}}
keys of self-play and populations:
  given:
    policies: {sharing: by_role}
    self_play:
      policies: [agent]
      save_every: 100
      window: 2
      latest: 0.25
      sampling: priority
      swap_every: 30
      team_change: 400
      initial_elo: 0
      elo_k: 32
    population:
      mix: {learner: 2, random: 1, idle: 1, old: 1}
      guests: {old: {run: $RUN, policy: shared, weights: best}}
      slots: [agent_1]
      min_learners: 0
    stop: {env_steps: 100000, target: [{metric: elo, at_least: 1400}]}
keys of curricula:
  given:
    env: {kind: custom, factory: "envs.probes:Memory", args: {players: 3}, parameters: {length: 3}}
    stop: {env_steps: 100000, policy_agent_steps: {shared: 50000}}
    curriculum:
      wait:
        - name: first
          parameters: {length: {uniform: [2, 4]}}
          shaping: {bonuses: {scored: 1}}
          until: {progress: 0.5, env_steps: 900, target: {at_least: 1}, min_episodes: 5, policy: shared}
        - {name: second, parameters: {length: {gaussian: [4, 1]}}, reset: true, until: {progress: 0.9}}
        - {name: third, parameters: {length: {ranges: [[2, 3], [5, 6]]}}}
a parameter's value:
  given: {env: {factory: "envs.probes:Memory", parameters: {length: {value: 3}}}}
  resolved: {env: {parameters: {length: 3}}}
keys of phases:
  given:
    phases:
      - {name: together, stop: {env_steps: 3000}}
      - {name: apart, policies: {sharing: independent}, init_from: {weights: best}}
keys of seeds:
  given: {seeds: 2}
keys of optuna with asha:
  given:
    sweep:
      parameters:
        network.activation: {choices: [relu, swish]}
        algorithm.gamma: {uniform: [0.5, 0.9]}
        algorithm.learning_rate: {log_uniform: [0.001, 0.01]}
        algorithm.epochs: {integers: [1, 3]}
      search: optuna
      trials: 2
      metric: length
      policy: shared
      goal: min
      scheduler: {name: asha, env_steps: 5000, reduction: 2}
keys of pbt:
  given:
    sweep:
      parameters: {algorithm.gamma: {choices: [0.9, 0.8]}}
      scheduler: {name: pbt, env_steps: 5000, share: 0.5}

keys of ppo:
  given:
    algorithm: &own_ppo
      <<: &own_policy_gradient
        <<: &own_common
          agent_steps_per_update: 300
          max_lag: 1
          minibatch_size: 30
          learning_rate: 0.25
          gamma: 0.5
          reward_scale: 2
          max_gradient_norm: 0
        epochs: 5
        entropy: 0.5
        gae_lambda: 0.5
        horizon: 7
        value_weight: 2
      name: ppo
      clip: 0.5
keys of mappo: {given: {algorithm: {<<: *own_ppo, name: mappo}}}
keys of appo: {given: {algorithm: {<<: *own_ppo, name: appo}}}
keys of impala: {given: {algorithm: {<<: *own_policy_gradient, name: impala}}}
keys of dqn:
  given:
    algorithm:
      <<: &own_replay {<<: *own_common, replay_size: 900, warmup: 9, agent_steps_per_gradient: 2, n_step: 5, tau: 0.5}
      name: dqn
      exploration: 0.5
keys of sac: {given: {algorithm: {<<: *own_replay, name: sac, temperature: 0.5}}}

keys of meltingpot:
  given:
    env:
      kind: meltingpot
      substrate: paintball__king_of_the_hill
      roles: [default, default, default, default]
      observations: [RGB]
      downsample: false
      deterministic: false
    policies: {sharing: by_team}
    network: {kind: conv, conv: [{filters: 4, kernel: 3, stride: 8, residual_blocks: 1}]}
    evaluation: {every_env_steps: 5000, video: true, bots: $RUN}
    stop: {env_steps: 100000, target: [{metric: social/peace, at_least: 1}]}
keys of unity:
  given:
    env:
      kind: unity
      path: $BUILD
      args: [--level, two]
      behaviours: [Balance]
      parameters: {mass: 2}
      side_channels: ["tests.test_released_surface:Channel"]
      base_port: 6000
      editor_port: 6100
      no_graphics_monitor: true
      timeout: 5
      num_areas: 2
      no_graphics: true
      width: 10
      height: 20
      quality_level: 1
      time_scale: 2
      target_frame_rate: 30
      capture_frame_rate: 40
    network: {attention: 8}

value mixing and intrinsic rewards:
  given:
    algorithm:
      name: qmix
      normalize_rewards: true
      intrinsic_rewards: [rnd, {name: curiosity, until_reward_density: 0.5}]
  resolved:
    algorithm:
      name: qmix
      mixer_width: 32
      global_state: null
      normalize_rewards: true
      intrinsic_rewards:
        - {name: rnd, weight: 0.01, normalize: true, epochs: 0.25, hidden: [64, 64]}
        - name: curiosity
          until_reward_density: 0.5
          learning_rate: 0.0003
          minibatch_size: 1024
          epochs: 1
          forward_share: 0.2

a variant of a substrate:
  given:
    env:
      substrate: commons_harvest__open
      players: 2
      map: "WWWWW\nWQAQW\nWPPPW\nWWWWW\n"
      max_length: 50
      components: {Edible: {rewardForEating: 2}}
      disabled_actions: [fireZap]

own methods:
  given:
    network: {module: "tests.own_methods:Gru", module_args: {width: 4}}
    shaping: {function: "tests.own_methods:visits", function_args: {bonus: 1}}
    callbacks: [{name: "tests.own_methods:Updates", args: {step: 2}}]
    population:
      mix: {learner: 1, it: 1}
      guests: {it: {script: "tests.own_methods:Constant", args: {action: 0}}}
