import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.sparse.csgraph import connected_components

from repulsive.envs import DeepSea, FourRooms


def play(env, actions):
    env.reset(seed=0)
    return list(zip(*(env.step(action)[:4] for action in actions), strict=True))


@pytest.mark.parametrize("name", ["Line", "FourRooms", "DeepSea"])
def test_gymnasiums_checker(name):
    check_env(gymnasium.make(f"repulsive/{name}-v0", render_mode="rgb_array").unwrapped)


def test_the_line_moves_clips_and_truncates():
    env = gymnasium.make("repulsive/Line-v0", reward=lambda position: 9 * position)
    seen, rewards, terminated, truncated = play(env, [0, 6, 6, 5, 6, 3, 2, 1, 0, 4])
    np.testing.assert_allclose(rewards, [0, 3, 6, 8, 9, 9, 8, 6, 3, 4])
    np.testing.assert_allclose(9 * np.ravel(seen), rewards, rtol=1e-6)
    assert (any(terminated), truncated.index(True)) == (False, 9)
    with pytest.raises(ValueError, match="action"):
        env.step(7)


def test_four_rooms_are_joined_by_four_doors():
    cells = FourRooms().cells
    for closed, parts in ((), 1), (((3, 6), (10, 6), (6, 2), (7, 9)), 4):
        free = np.array([cell for cell in cells if cell not in closed])
        assert connected_components(np.abs(free[:, None] - free).sum(2) == 1)[0] == parts
    assert len(cells) == 104


def test_four_rooms_pays_where_asked_and_walls_block():
    env = FourRooms({(2, 2): 0.7})
    frames, rewards, *_ = play(env, [0, 1, 2, 3])
    assert rewards == (0, 0, 0.7, 0)
    assert [np.argwhere(frame[..., 2] == 0).tolist() for frame in frames] == [
        [[1, 1]], [[1, 2]], [[2, 2]], [[2, 1]],
    ]  # fmt: skip
    with pytest.raises(ValueError, match="free cells"):
        FourRooms({(0, 0): 1})


def test_one_path_in_deep_sea_finds_the_treasure():
    plays = [play(DeepSea(5), actions) for actions in np.ndindex((2,) * 5)]
    returns = sorted(sum(rewards) for _, rewards, _, _ in plays)
    assert returns[-2:] == pytest.approx([0, 0.99])
    assert {terminated.index(True) for _, _, terminated, _ in plays} == {4}
