description: clean_up with prosocial, inequity-averse and selfish players
env: clean_up
policies:
  sharing: {"player_[0-2]": prosocial, "player_[3-4]": fair, "*": selfish}
  overrides:
    prosocial: {shaping: {svo: 45}}
    fair: {shaping: {inequity: {guilt: 0.05}}}
network: {normalize: true, shared_trunk: false}
algorithm: {env_steps_per_update: 1024, minibatch_size: 512}
shaping: {bonuses: {player_cleaned: 1}}
stop: {env_steps: 80k}
