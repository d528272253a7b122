"""Makes forks of Melting Pot."""

import shutil

from envs.meltingpot import forks

UPDATERS = "function Avatar:registerUpdaters(updaterRegistry)\n"
PAY = "updaterRegistry:registerUpdater{priority = 10, updateFn = function() self:addReward(%d) end}"


def make_fork(folder, pay=None):
    """Copy Melting Pot into `folder`. With `pay`, its Lua gives each player that at each step."""
    left_out = shutil.ignore_patterns("assets", "__pycache__")
    shutil.copytree(forks.published().folder, folder / "meltingpot", ignore=left_out)
    if pay:
        edit(folder, "lua/modules/avatar_library.lua", UPDATERS, UPDATERS + PAY % pay)
    return folder


def edit(fork, name, old, new):
    file = fork / "meltingpot" / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
