-- Builds the same level with less work.

local args = require 'common.args'
local read_settings = require 'common.read_settings'
local tables = require 'common.tables'
local TileSet = require 'common.tile_set'.TileSet
local prefab_utils = require 'meltingpot.lua.modules.prefab_utils'

-- Every object draws its own sprites, so a wall's are drawn hundreds of times. The last drawing
-- of a name is the one that stays.
local function drawEachSpriteOnce()
  local finish, calls, lastCall = TileSet.set, {}, {}
  for _, method in ipairs{'addColor', 'addShape'} do
    local draw = TileSet[method]
    TileSet[method] = function(_, name, look, palette)
      calls[#calls + 1] = {draw, name, look, palette}
      lastCall[name] = #calls
    end
  end
  function TileSet:set()
    for position, call in ipairs(calls) do
      if lastCall[call[2]] == position then call[1](self, call[2], call[3], call[4]) end
    end
    calls, lastCall = {}, {}
    return finish(self)
  end
end

local ONLY_READ = {palettes = true, spriteShapes = true, spriteRGBColors = true}

local function copyPrefab(source)
  local copy = {}
  for key, value in next, source do
    if type(value) == 'table' and not ONLY_READ[key] then value = copyPrefab(value) end
    copy[key] = value
  end
  return setmetatable(copy, getmetatable(source))
end

-- Objects on the map are deep copies of a prefab. They can share its pictures and metatables.
local function sharePrefabsPictures()
  local build, deepCopy = prefab_utils.buildGameObjectConfigs, tables.deepCopy
  function prefab_utils.buildGameObjectConfigs(...)
    tables.deepCopy = copyPrefab
    local configs = build(...)
    tables.deepCopy = deepCopy
    return configs
  end
end

-- For functions that only fill tables with string keys, or sort the keys themselves.
local function inAnyOrder(original, plainPairs)
  return function(first, second, third)
    local ordered = pairs
    pairs = plainPairs
    local result = original(first, second, third)
    pairs = ordered
    return result
  end
end

return function(plainPairs)
  args.parse = inAnyOrder(args.parse, plainPairs)
  read_settings.apply = inAnyOrder(read_settings.apply, plainPairs)
  drawEachSpriteOnce()
  sharePrefabsPictures()
end
