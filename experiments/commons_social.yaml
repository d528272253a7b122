description: A commons with prosocial, inequity-averse and selfish players
env: commons_harvest__open
policies:
  sharing: {"player_[0-2]": prosocial, "player_[3-4]": fair, "*": selfish}
  overrides:
    prosocial: {shaping: {svo: 45}}
    fair: {shaping: {inequity: {guilt: 0.05}}}
stop: {env_steps: 1M}
