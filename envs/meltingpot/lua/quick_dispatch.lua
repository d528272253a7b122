-- Calls the same methods of the same components in the same order, from lists that are made once.
-- Melting Pot searches an object's components, and makes closures and tables, for every call.

local GameObject = require 'meltingpot.lua.modules.game_object'.GameObject
local BaseSimulation = require 'meltingpot.lua.modules.base_simulation'.BaseSimulation

local function inOrder(object)
  local components = object._inOrder
  if not components then
    components = {}
    for _, namesakes in pairs(object._components) do
      for i = 1, #namesakes do components[#components + 1] = namesakes[i] end
    end
    object._inOrder = components
  end
  return components
end

-- Nil if there are none.
local function having(object, method)
  if not object:hasComponentWithFunction(method) then return nil end
  local found = {}
  for _, component in ipairs(inOrder(object)) do
    if component[method] then found[#found + 1] = component end
  end
  return found
end

-- For the engine. It says whether any component returned true, which blocks a beam.
local function callback(object, method, detail)
  local components, objectOf = having(object, method), object.simulation._variables.pieceToGameObject
  if not components then return nil end
  return function(_, _, piece)
    local other, isBlocked = objectOf[piece], false
    for i = 1, #components do
      local component = components[i]
      if component[method](component, other, detail) then isBlocked = true end
    end
    return isBlocked
  end
end

local function callbacksOfAllStates(object)
  local shared = {onBlocked = callback(object, 'onBlocked')}
  if object:hasComponentWithFunction('onHit') then
    shared.onHit = {}
    for hit in next, object._hitsTable do shared.onHit[hit] = callback(object, 'onHit', hit) end
  end
  if object:hasComponentWithFunction('onEnter') or object:hasComponentWithFunction('onExit') then
    shared.onContact = {}
    for _, contact in ipairs(object._contactsTable) do
      shared.onContact[contact] = shared.onContact[contact] or {
        enter = callback(object, 'onEnter', contact),
        leave = callback(object, 'onExit', contact),
      }
    end
  end
  local watchers = having(object, 'onStateChange')
  shared.onAdd = watchers and function()
    for i = 1, #watchers do watchers[i]:onStateChange(object._previousState) end
  end
  return shared
end

local function addTypeCallbacks(object, callbacks)
  local shared = callbacksOfAllStates(object)
  -- To the engine, a state without callbacks is the same as one whose callbacks do nothing.
  object._isScenery = not next(shared) and not next(object._updaterRegistry._updateTable)
  if object._isScenery then return end
  for _, state in ipairs(object:getAllStates()) do
    local name = tostring(state)
    callbacks[object:getUniqueState(state)] = {
      onUpdate = {},
      onHit = shared.onHit,
      onContact = shared.onContact,
      onBlocked = shared.onBlocked,
      onAdd = shared.onAdd,
      onRemove = shared.onAdd and function() object._previousState = name end,
    }
  end
end

local function everyones(simulation, method)
  local components = {}
  for _, object in ipairs(simulation._variables.objectsByFunctionName[method]) do
    for _, component in ipairs(object._components_by_function[method]) do
      components[#components + 1] = component
    end
  end
  return components
end

local function update(simulation)
  if not simulation._updating then
    simulation._updating = {everyones(simulation, 'preUpdate'), everyones(simulation, 'update')}
  end
  local first, second = simulation._updating[1], simulation._updating[2]
  for i = 1, #first do first[i]:preUpdate() end
  for i = 1, #second do second[i]:update() end
end

local function discreteActions(simulation, actions)
  if not simulation._acting then
    simulation._acting = {}
    for _, avatar in pairs(simulation._variables.avatarObjects) do
      for _, component in ipairs(inOrder(avatar)) do
        if component.discreteActions then table.insert(simulation._acting, component) end
      end
    end
  end
  local acting = simulation._acting
  for i = 1, #acting do acting[i]:discreteActions(actions) end
end

return function()
  BaseSimulation.update, BaseSimulation.discreteActions = update, discreteActions
  GameObject.addTypeCallbacks = addTypeCallbacks

  -- Only callbacks read its results, and those are replaced above.
  function GameObject:_doOnAllComponents(visit)
    local components = inOrder(self)
    for i = 1, #components do visit(components[i]) end
  end

  -- The original joins its error message before it knows whether there is an error.
  local getComponent = GameObject.getComponent
  function GameObject:getComponent(name)
    local namesakes = self._components[name]
    if namesakes then return namesakes[1] end
    return getComponent(self, name)
  end
end
