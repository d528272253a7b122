-- Mends two errors with which the level factory_of_the_commons ends in the middle of an episode.

local GameObject = require 'meltingpot.lua.modules.game_object'.GameObject
local Transform = require 'meltingpot.lua.modules.component_library'.Transform

return function()
  -- A hopper that is fed asks for the state nil. Melting Pot 2.4.1 raises an error for that, where
  -- earlier versions enter the same state again.
  local setState = GameObject.setState
  function GameObject:setState(state) return setState(self, state or self:getState()) end

  -- An avatar that faces the edge of the map takes the edge for an object to grasp.
  local cast = Transform.rayCastDirection
  function Transform:rayCastDirection(...)
    local _, object, offset = cast(self, ...)
    return object ~= nil, object, offset
  end
end
