-- The level that the engine loads. It prepares the Lua state, then becomes the real level.
-- Settings that start with `harness.` are for this file; the real level gets the others.

local helpers = require 'common.helpers'
local log = require 'common.log'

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

-- Hidden agenda prints this for each player in every episode, into output that may be JSON.
local function withoutStrayLine(say)
  return function(...)
    if ... ~= 'INIT ADD SPRITES' then say(...) end
  end
end

local api = {}

function api:init(settings)
  -- Nearly all that building allocates lives as long as the episode, so collecting is wasted there.
  collectgarbage('stop')
  local folder = take(settings, 'levelFolder')
  local compiles, isQuick = take(settings, 'jit') == 'on', take(settings, 'shortcuts') == 'on'
  local isGuarded = take(settings, 'guard') == 'on'
  if not compiles then jit.off() end
  local plainPairs = pairs
  if take(settings, 'deterministic') == 'on' then
    pairs = require 'ordered_pairs'(tonumber(settings.env_seed))
  end
  -- Its warnings are for the authors of levels, and would come again with every episode.
  log.setLogLevel('ERROR')
  print = withoutStrayLine(print)
  package.path = folder .. '/?.lua;' .. package.path

  local level = dofile(folder .. '/init.lua')
  for name, member in next, level do self[name] = member end
  if folder:match('factory_of_the_commons$') then
    require 'mend_factory'()
    require 'factory_events'
  end
  local nextFrame, smallViews = function() end, nil
  if isQuick then
    require 'quick_build'(plainPairs)
    require 'quick_dispatch'()
    if folder:match('grid_land$') then require 'quick_shuffle'() end
    nextFrame = require 'quick_states'()
    smallViews = compiles and tonumber(settings.spriteSize) == 8 and require 'small_views'() or nil
  end
  withoutDebugStrings(level.init)(self, settings)

  function self:start(...)
    collectgarbage('stop')
    withoutDebugStrings(level.start)(self, ...)
    nextFrame()
    collectgarbage('restart')
  end
  function self:advance(steps)
    local continues, reward = level.advance(self, steps)
    nextFrame()
    return continues, reward
  end
  require 'all_players'(self, smallViews)
  if isGuarded then require 'guard'(self) end
end

return api
