-- The official level with the ordered `pairs`, and nothing else of ours.

local api = {}

function api:init(settings)
  local folder, orderedPairs = settings.testLevelFolder, settings.testOrderedPairs
  settings.testLevelFolder, settings.testOrderedPairs = nil, nil
  pairs = dofile(orderedPairs)(tonumber(settings.env_seed))
  package.path = folder .. '/?.lua;' .. package.path
  local level = dofile(folder .. '/init.lua')
  for name, member in next, level do self[name] = member end
  level.init(self, settings)
end

return api
