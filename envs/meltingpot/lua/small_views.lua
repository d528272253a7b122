-- Every player's view with one pixel for each sprite, without drawing the views.
--
-- A cell of a view is a stack of sprite ids, and an episode has only some hundreds of different
-- stacks. The engine's own renderer draws each once, and its mean colour is kept.

local bit = require 'bit'
local ffi = require 'ffi'
local tensor = require 'system.tensor'
local tile = require 'system.tile'

local SLOTS = 2^14
local SPRITE_PIXELS = 64

-- A tensor starts with two vectors (shape and strides), an offset, and the address of its numbers.
local function words(userdata) return ffi.cast('uintptr_t*', userdata) end
local function numbersOf(userdata, pointerType) return ffi.cast(pointerType, words(userdata)[7]) end

-- Looks at the tensors' own fields first, so that no wrong address is ever followed.
local function tensorsAreAsExpected()
  local whole = tensor.Int32Tensor{{11, 12, 13}, {21, 22, 23}}
  local row = whole:select(1, 2)
  local a, b = words(whole), words(row)
  return a[1] - a[0] == 16 and a[4] - a[3] == 16 and b[1] - b[0] == 8 and a[6] == 0 and b[6] == 3
      and a[7] == b[7] and numbersOf(whole, 'int32_t*')[4] == 22
end

-- LuaJIT compiles short inner loops badly, so the loop over a stack is written out.
local function compileLookUp(layers)
  local terms, tests = {}, {}
  for layer = 0, layers - 1 do
    terms[#terms + 1] = ('ids[at + %d] * %d'):format(layer, (layer + 3)^5 * 7919 % 1000003)
    tests[#tests + 1] = ('bxor(ids[at + %d], stacks[kept + %d])'):format(layer, layer)
  end
  return assert(loadstring(([[
    local band, bor, bxor = bit.band, bit.bor, bit.bxor
    return function(ids, cells, stacks, colours, out, learn)
      for cell = 0, cells - 1 do
        local at = cell * %d
        local slot = band(%s, %d)
        local kept = slot * %d
        if bor(%s) ~= 0 then learn(ids + at, slot) end
        out[3 * cell] = colours[3 * slot]
        out[3 * cell + 1] = colours[3 * slot + 1]
        out[3 * cell + 2] = colours[3 * slot + 2]
      end
    end
  ]]):format(layers, table.concat(terms, ' + '), SLOTS - 1, layers, table.concat(tests, ', '))))()
end

-- Halves go to the even neighbour, as in NumPy and OpenCV.
local function roundedMean(sum)
  return bit.rshift(sum + SPRITE_PIXELS / 2 - 1 + bit.band(bit.rshift(sum, 6), 1), 6)
end

-- A stack takes its slot from whichever had it before.
local function newPainter(Scene, tileSet, layers)
  local stacks, colours = ffi.new('int32_t[?]', SLOTS * layers), ffi.new('uint8_t[?]', SLOTS * 3)
  ffi.fill(stacks, ffi.sizeof(stacks), 0x7f)
  local scene, stack = Scene{shape = {height = 1, width = 1}, set = tileSet}, tensor.Int32Tensor(1, 1, layers)
  local function learn(ids, slot)
    ffi.copy(stacks + slot * layers, ids, 4 * layers)
    ffi.copy(numbersOf(stack, 'int32_t*'), ids, 4 * layers)
    local pixels = numbersOf(scene:render(stack), 'uint8_t*')
    for channel = 0, 2 do
      local sum = 0
      for pixel = 0, SPRITE_PIXELS - 1 do sum = sum + pixels[3 * pixel + channel] end
      colours[3 * slot + channel] = roundedMean(sum)
    end
  end
  local lookUp = compileLookUp(layers)
  return function(ids, cells, out)
    lookUp(numbersOf(ids, 'int32_t*'), cells, stacks, colours, out, learn)
  end
end

-- Call it before the level is built. It returns a function that takes the players' `RGB`
-- observations and gives one that has all their small views, or nil if that cannot be done.
return function()
  if not tensorsAreAsExpected() then return function() end end
  local Scene, tileSet, onlyIds = tile.Scene, nil, false
  -- A scene that can be told to hand back what it was asked to draw.
  function tile.Scene(arguments)
    local scene = Scene(arguments)
    tileSet = arguments.set
    return {
      shape = function() return scene:shape() end,
      render = function(_, ids) return onlyIds and ids or scene:render(ids) end,
    }
  end

  return function(views)
    local height, width = views[1].shape[1] / 8, views[1].shape[2] / 8
    for _, view in ipairs(views) do
      if view.shape[1] ~= 8 * height or view.shape[2] ~= 8 * width then return nil end
    end
    local small, paint = tensor.ByteTensor(#views, height, width, 3), nil
    local out, cells = numbersOf(small, 'uint8_t*'), height * width
    return {
      type = 'tensor.ByteTensor',
      shape = small:shape(),
      func = function(grid)
        onlyIds = true
        for player = 1, #views do
          local ids = views[player].func(grid)
          paint = paint or newPainter(Scene, tileSet, ids:shape()[3])
          paint(ids, cells, out + 3 * cells * (player - 1))
        end
        onlyIds = false
        return small
      end,
    }
  end
end
