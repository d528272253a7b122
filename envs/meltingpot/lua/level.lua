-- The level that the engine loads. It prepares the Lua state, then becomes the real level.
-- Settings that start with `harness.` are for this file; the real level gets the others.

local helpers = require 'common.helpers'
local tensor = require 'system.tensor'

local function take(settings, name)
  local value = settings['harness.' .. name]
  settings['harness.' .. name] = nil
  return value
end

-- Building a level formats whole tables for log lines that are then discarded, which is most of
-- the time of a reset. The strings reach nothing but the log and error messages.
local function withoutDebugStrings(step)
  return function(...)
    local format = helpers.tostring
    helpers.tostring = function() return '' end
    step(...)
    helpers.tostring = format
  end
end

-- Adds an observation: for each player, the steps so far that it has spent off the map.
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
  table.insert(api._observations, {
    name = 'HARNESS.STEPS_OUT_OF_PLAY',
    type = 'tensor.Int32Tensor',
    shape = {#counts},
    func = function() return tensor.Int32Tensor(counts) end,
  })
end

local api = {}

function api:init(settings)
  local folder = take(settings, 'levelFolder')
  if take(settings, 'jit') == 'off' then jit.off() end
  if take(settings, 'deterministic') == 'on' then
    pairs = require 'ordered_pairs'(tonumber(settings.env_seed))
  end
  package.path = folder .. '/?.lua;' .. package.path

  local level = dofile(folder .. '/init.lua')
  for name, member in next, level do self[name] = member end
  self.start = withoutDebugStrings(level.start)
  -- Nearly all that `init` allocates lives as long as the episode, so collecting is wasted there.
  collectgarbage('stop')
  withoutDebugStrings(level.init)(self, settings)
  collectgarbage('restart')
  countStepsOutOfPlay(self)
end

return api
