-- Gives the level factory_of_the_commons events, as it logs none of its own. The play is the same.

local events = require 'system.events'
local registry = require 'meltingpot.lua.modules.component_registry'

-- A fork may have done away with a component.
local classes = registry.getAllComponents()
local AppleComponent, AvatarGrasp = classes.AppleComponent or {}, classes.AvatarGrasp or {}
local Receivable = classes.Receivable or {}
local onEnter, grasp, beReceived = AppleComponent.onEnter, AvatarGrasp.grasp, Receivable._beReceived

-- How far a dispenser looks for hoppers.
local RADIUS = 2

local function returnsCube(simulation, hopper)
  for _, sign in ipairs(simulation:getAllGameObjectsWithComponent('DispenserIndicator')) do
    local place, outputs = sign:getPosition(), sign:getComponent('DispenserIndicator')
    local isNear = (place[1] - hopper[1]) ^ 2 + (place[2] - hopper[2]) ^ 2 <= RADIUS ^ 2
    if isNear and (outputs:getObjectOne() == 'BlueCube' or outputs:getObjectTwo() == 'BlueCube') then
      return true
    end
  end
  return false
end

function AppleComponent:onEnter(other, contact)
  if contact == 'avatar' and self.gameObject:getState() == self._liveState then
    events:add('edible_consumed', 'dict', 'player_index', other:getComponent('Avatar'):getIndex())
  end
  return onEnter(self, other, contact)
end

function AvatarGrasp:grasp(token)
  token._lastCarrier = self:avatarIndex()
  events:add('picked_up', 'dict', 'player_index', token._lastCarrier)
  return grasp(self, token)
end

function Receivable:_beReceived()
  local token = self.gameObject
  local player = token._lastCarrier
  if player then
    token._lastCarrier = nil
    events:add('dropped_into_hopper', 'dict', 'player_index', player)
    local isCube = token:getComponent('Token'):getType() == 'BlueCube'
    if isCube and not returnsCube(token.simulation, token:getPosition()) then
      events:add('cube_used_up', 'dict', 'player_index', player)
    end
  end
  return beReceived(self)
end
