-- Returns a function that makes a `pairs` whose order depends on a seed and on nothing else.
--
-- LuaJIT visits string and table keys in an order that differs from one Lua state to the next,
-- and the games draw random numbers inside such loops. Sorting the keys would repeat, but would
-- also put the same player first in every episode. So they are shuffled by a seeded hash.

local bit = require 'bit'
local bxor, rshift, tobit = bit.bxor, bit.rshift, bit.tobit
local next, type, sort = next, type, table.sort

-- The product modulo 2^32, in halves so that it stays exact in a double.
local function multiply(a, b)
  return tobit(bit.band(a, 0xffff) * b + bit.lshift(tobit(rshift(a, 16) * b), 16))
end

local function mix(hash)
  hash = multiply(bxor(hash, rshift(hash, 16)), 0x7feb352d)
  hash = multiply(bxor(hash, rshift(hash, 15)), 0x046ca68b)
  return bxor(hash, rshift(hash, 16))
end

local function nameOf(key)
  if type(key) == 'string' then return key end
  if type(key) == 'boolean' then return tostring(key) end
  local id = type(key) == 'table' and rawget(key, '_id')
  return id or error('deterministic mode cannot order a key of type ' .. type(key))
end

return function(seed)
  local ranks = setmetatable({}, {__index = function(known, key)
    local name, hash = nameOf(key), mix(tobit(seed))
    for i = 1, #name do hash = mix(bxor(hash, name:byte(i))) end
    known[key] = hash
    return hash
  end})

  local function before(a, b)
    local aIsNumber, bIsNumber = type(a) == 'number', type(b) == 'number'
    if aIsNumber and bIsNumber then return a < b end
    if aIsNumber or bIsNumber then return aIsNumber end
    if ranks[a] ~= ranks[b] then return ranks[a] < ranks[b] end
    return nameOf(a) < nameOf(b)
  end

  local function onlyNumberKeys(t)
    for key in next, t do
      if type(key) ~= 'number' then return false end
    end
    return true
  end

  return function(t)
    -- Number keys already come in the same order every time, and that order is the game's own.
    if onlyNumberKeys(t) then return next, t, nil end
    local keys, position = {}, 0
    for key in next, t do keys[#keys + 1] = key end
    sort(keys, before)
    return function()
      while position < #keys do
        position = position + 1
        -- A loop may clear entries that it has not reached yet.
        local value = rawget(t, keys[position])
        if value ~= nil then return keys[position], value end
      end
    end
  end
end
