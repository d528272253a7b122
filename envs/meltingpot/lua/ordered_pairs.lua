-- Returns a function that makes a `pairs` whose order depends on a seed and on nothing else.
--
-- LuaJIT visits string and table keys in an order that differs from one Lua state to the next,
-- and the games draw random numbers inside such loops. Sorting the keys would repeat, but would
-- also put the same player first in every episode. So they are shuffled by a seeded hash.

local bit = require 'bit'
local bxor, rshift, tobit = bit.bxor, bit.rshift, bit.tobit
local byte, next, rawget, type, sort = string.byte, next, rawget, type, table.sort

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
  local kind = type(key)
  if kind == 'string' then return key end
  if kind == 'table' and rawget(key, '_id') then return '\0' .. key._id end
  if kind == 'boolean' or kind == 'number' then return '\1' .. tostring(key) end
  error('deterministic mode cannot order a key of type ' .. kind)
end

-- 52 bits, so that it is exact in a double and no two keys share one.
local function hash(name, salt)
  local high, low = salt, 0
  for i = 1, #name do
    high = tobit(bxor(high, rshift(high, 15), byte(name, i)) * 0x9e377)
    low = bit.band(low * 31 + byte(name, i), 0xfffff)
  end
  return mix(bxor(mix(high), salt)) * 2^20 + low
end

local function onlyNumberKeys(t)
  for key in next, t do
    if type(key) ~= 'number' then return false end
  end
  return true
end

return function(seed)
  local salt, rankOf, keyOf = mix(tobit(seed)), {}, {}

  local function newRank(key)
    -- As in LuaJIT, a list's items come before the table's other entries.
    local isIndex = type(key) == 'number' and key % 1 == 0
    local rank = isIndex and key - 2^52 or hash(nameOf(key), salt)
    rankOf[key], keyOf[rank] = rank, key
    return rank
  end

  -- The loop's state is its ranks, with the table at index 0 and the position at -1.
  local function following(ranks)
    for position = ranks[-1] + 1, #ranks do
      local key = keyOf[ranks[position]]
      -- A loop may clear entries that it has not reached yet.
      local value = rawget(ranks[0], key)
      if value ~= nil then
        ranks[-1] = position
        return key, value
      end
    end
  end

  return function(t)
    -- Number keys already come in the same order every time, and that order is the game's own.
    if onlyNumberKeys(t) then return next, t, nil end
    local ranks, count = {[-1] = 0, [0] = t}, 0
    for key in next, t do
      count = count + 1
      ranks[count] = rankOf[key] or newRank(key)
    end
    sort(ranks)
    return following, ranks, nil
  end
end
