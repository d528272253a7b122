description: Harvesters who are also paid for influencing each other, by social_influence.py
env: commons_harvest__open
network: {normalize: true}
algorithm:
  intrinsic_rewards:
    name: social_influence:SocialInfluence
    normalize: true
    weight: {start: 0, end: 0.02}
stop: {env_steps: 200k}
