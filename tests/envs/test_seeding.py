from envs.seeding import episode_id, episode_seed


def test_a_games_episodes_do_not_fall_into_a_loop():
    # Among 100,000 draws of 31 bits, chance alone repeats two or three.
    assert len({episode_seed(7, number) for number in range(100_000)}) > 99_990


def test_many_games_do_not_replay_each_others_episodes():
    episodes = [(seed, number) for seed in range(256) for number in range(400)]
    assert len({episode_seed(*each) for each in episodes}) > len(episodes) - 10
    ids = {episode_id(*each) for each in episodes}
    assert len(ids) == len(episodes)
    assert max(ids) < 2**53
