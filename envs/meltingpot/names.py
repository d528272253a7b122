"""Names in Melting Pot 2.4.1, known without installing it. A test compares them to the source."""

SUBSTRATES = (
    "allelopathic_harvest__open",
    "bach_or_stravinsky_in_the_matrix__arena",
    "bach_or_stravinsky_in_the_matrix__repeated",
    "boat_race__eight_races",
    "chemistry__three_metabolic_cycles",
    "chemistry__three_metabolic_cycles_with_plentiful_distractors",
    "chemistry__two_metabolic_cycles",
    "chemistry__two_metabolic_cycles_with_distractors",
    "chicken_in_the_matrix__arena",
    "chicken_in_the_matrix__repeated",
    "clean_up",
    "coins",
    "collaborative_cooking__asymmetric",
    "collaborative_cooking__circuit",
    "collaborative_cooking__cramped",
    "collaborative_cooking__crowded",
    "collaborative_cooking__figure_eight",
    "collaborative_cooking__forced",
    "collaborative_cooking__ring",
    "commons_harvest__closed",
    "commons_harvest__open",
    "commons_harvest__partnership",
    "coop_mining",
    "daycare",
    "externality_mushrooms__dense",
    "factory_commons__either_or",
    "fruit_market__concentric_rivers",
    "gift_refinements",
    "hidden_agenda",
    "paintball__capture_the_flag",
    "paintball__king_of_the_hill",
    "predator_prey__alley_hunt",
    "predator_prey__open",
    "predator_prey__orchard",
    "predator_prey__random_forest",
    "prisoners_dilemma_in_the_matrix__arena",
    "prisoners_dilemma_in_the_matrix__repeated",
    "pure_coordination_in_the_matrix__arena",
    "pure_coordination_in_the_matrix__repeated",
    "rationalizable_coordination_in_the_matrix__arena",
    "rationalizable_coordination_in_the_matrix__repeated",
    "running_with_scissors_in_the_matrix__arena",
    "running_with_scissors_in_the_matrix__one_shot",
    "running_with_scissors_in_the_matrix__repeated",
    "stag_hunt_in_the_matrix__arena",
    "stag_hunt_in_the_matrix__repeated",
    "territory__inside_out",
    "territory__open",
    "territory__rooms",
)

# Those that the compiled engine plays. `scripts/parity/engine_parity.py` holds each equal to Lua's.
COMPILED_SUBSTRATES = SUBSTRATES
ENGINES = ("auto", "compiled", "lua")

# What Melting Pot's scenarios let a policy see. Training on more would not carry over to them.
PERMITTED_OBSERVATIONS = (
    "COLLECTIVE_REWARD",
    "HUNGER",
    "INVENTORY",
    "MY_OFFER",
    "OFFERS",
    "READY_TO_SHOOT",
    "RGB",
    "STAMINA",
    "VOTING",
)

# In place of the bots' folder or the baselines' file, this fetches DeepMind's.
DOWNLOAD = "download"
