-- Observations of all players at once, named `ALL.*`. One call to the engine then replaces many.

local tensor = require 'system.tensor'

local function countStepsOutOfPlay(api)
  local avatars, counts = {}, {}
  for _, object in next, api.simulation:getAvatarGameObjects() do
    local avatar = object:getComponent('Avatar')
    avatars[avatar:getIndex()], counts[avatar:getIndex()] = avatar, 0
  end
  local advance = api.advance
  function api:advance(steps)
    local continues, reward = advance(self, steps)
    for player = 1, #avatars do
      if not avatars[player]:isAlive() then counts[player] = counts[player] + 1 end
    end
    return continues, reward
  end
  return {
    type = 'tensor.Int32Tensor',
    shape = {#counts},
    func = function() return tensor.Int32Tensor(counts) end,
  }
end

-- Each avatar's column and row, or -1 while it is off the map.
local function positions(api, count)
  return {
    type = 'tensor.Int32Tensor',
    shape = {count, 2},
    func = function()
      local cells = {}
      for _, object in next, api.simulation:getAvatarGameObjects() do
        local avatar = object:getComponent('Avatar')
        local isOnMap = type(object:getLayer()) == 'string'
        cells[avatar:getIndex()] = isOnMap and object:getPosition() or {-1, -1}
      end
      return tensor.Int32Tensor(cells)
    end,
  }
end

local function numbers(observations)
  local values, stacked = {}, tensor.DoubleTensor(#observations)
  return {
    type = 'tensor.DoubleTensor',
    shape = {#observations},
    func = function(grid)
      for player = 1, #observations do values[player] = observations[player].func(grid) end
      stacked:val(values)
      return stacked
    end,
  }
end

-- `smallViews` is from `small_views.lua`, or nil.
return function(api, smallViews)
  local byName = {}
  for _, observation in ipairs(api._observations) do
    local player, name = observation.name:match('^(%d+)%.(.+)$')
    if player then
      byName[name] = byName[name] or {}
      byName[name][tonumber(player)] = observation
    end
  end
  local added = {
    POSITION = positions(api, #byName.REWARD),
    REWARD = numbers(byName.REWARD),
    READY_TO_SHOOT = byName.READY_TO_SHOOT and numbers(byName.READY_TO_SHOOT),
    SMALL_RGB = smallViews and smallViews(byName.RGB),
    STEPS_OUT_OF_PLAY = countStepsOutOfPlay(api),
  }
  for name, observation in next, added do
    observation.name = 'ALL.' .. name
    table.insert(api._observations, observation)
  end
end
