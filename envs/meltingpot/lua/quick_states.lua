-- Remembers objects' states, so that most reads and needless changes never reach the engine.
--
-- The engine queues a change of state and applies it later in the frame. A change to a layer that
-- is taken stays in the queue, maybe for many frames. So a state counts as `_known` only while
-- nothing is queued for the object. If we lose track of that, the engine is asked from then on.

local library = require 'meltingpot.lua.modules.component_library'
local StateManager, Transform = library.StateManager, library.Transform

local frame = 0
local getState, setState = StateManager.getState, StateManager.setState

local function learn(manager)
  local configs = manager._allStateConfigs
  manager._uniqueNames, manager._names = {}, {}
  manager._keepsItsLayer, manager._isPlain = true, true
  for _, config in ipairs(configs) do
    local unique = manager:getUniqueState(config.state)
    manager._uniqueNames[config.state], manager._names[unique] = unique, tostring(config.state)
    if rawget(config, 'layer') ~= rawget(configs[1], 'layer') then manager._keepsItsLayer = false end
    if type(config.contact) == 'string' or next(config.groups) then manager._isPlain = false end
  end
  -- Entering a state again restarts its age and wakes callbacks, which nothing here can notice.
  manager._isPlain = manager._isPlain and manager.gameObject._isScenery
  manager._piece = manager.gameObject:getPiece()
end

local function hasPiece(manager)
  local object = manager.gameObject
  if object:started() and object:getPiece() then learn(manager) end
  return manager._piece
end

local function quickGetState(manager)
  local state = manager._known
  if state then return state end
  local piece = manager._piece or hasPiece(manager)
  if not piece then return getState(manager) end
  state = manager._names[manager.gameObject._grid:state(piece)]
  local wanted = manager._wanted
  if not manager._isLost and (not wanted or (wanted == state and manager._wantedIn < frame)) then
    manager._known = state
  end
  return state
end

local function quickSetState(manager, grid, state)
  local piece = manager._piece or hasPiece(manager)
  local unique = piece and manager._uniqueNames[state]
  if not unique then
    manager._known, manager._isLost = nil, true
    return setState(manager, grid, state)
  end
  if not manager._isLost and (manager._isPlain or not manager._keepsItsLayer) then
    quickGetState(manager)
    if manager._isPlain and manager._known == state then return end
    -- An earlier change is still queued, and may be overtaken by this one.
    manager._isLost = not (manager._known or manager._keepsItsLayer or manager._wanted == state)
  end
  manager._known, manager._wanted, manager._wantedIn = nil, state, frame
  grid:setState(piece, unique)
end

-- Returns the function to call after each of the engine's updates.
return function()
  StateManager.getState, StateManager.setState = quickGetState, quickSetState

  local teleportToGroup, framesOld = Transform.teleportToGroup, Transform.framesOld
  function Transform:teleportToGroup(...)
    local manager = self.gameObject._stateManager
    manager._known, manager._isLost = nil, true
    return teleportToGroup(self, ...)
  end
  function Transform:framesOld()
    assert(not self.gameObject._stateManager._isPlain, 'The age of scenery is not kept.')
    return framesOld(self)
  end
  return function() frame = frame + 1 end
end
