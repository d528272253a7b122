-- Turns an error in a level's callbacks or observations into an error of the call that Python made.
--
-- The engine ends the whole process when Lua code that it has called back raises an error.

local tensor = require 'system.tensor'

return function(api)
  local failure = nil

  local function kept(isFine, ...)
    if isFine then return ... end
    failure = failure or tostring((...))
  end
  local function raise(...)
    if failure then error(failure, 0) end
    return ...
  end
  local function guardAll(callbacks)
    for key, member in next, callbacks do
      if type(member) == 'table' then
        guardAll(member)
      elseif type(member) == 'function' then
        callbacks[key] = function(...) return kept(pcall(member, ...)) end
      end
    end
  end

  local simulation = api.simulation
  local stateCallbacks = simulation.stateCallbacks
  function simulation:stateCallbacks(callbacks)
    stateCallbacks(self, callbacks)
    guardAll(callbacks)
  end

  -- An observation cannot fail, so one that has is a blank, and the next step raises its error.
  for _, observation in ipairs(api._observations) do
    local read = observation.func
    function observation.func(grid)
      local value = kept(pcall(read, grid))
      local kind = type(value)
      local isText = observation.type == 'String'
      if kind == 'userdata' or kind == 'number' or (isText and kind == 'string') then return value end
      failure = failure or ('the observation %s is a %s'):format(observation.name, kind)
      if isText then return '' end
      return tensor[observation.type:match('^tensor%.(%w+)$') or 'DoubleTensor'](unpack(observation.shape))
    end
  end

  local function readFailure() return failure or '' end
  table.insert(api._observations, {name = 'FAILURE', type = 'String', shape = {0}, func = readFailure})

  local start, advance = api.start, api.advance
  -- What failed first is the cause, even if it has made something else fail since.
  function api:start(...) return raise(kept(pcall(start, self, ...))) end
  function api:advance(...) return raise(kept(pcall(advance, self, ...))) end
  -- Asking for the actions cannot fail either, so that is tried here, where it can.
  api:discreteActionSpec()
end
