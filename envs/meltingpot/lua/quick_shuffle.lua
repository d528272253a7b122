-- Shuffles the reactions of each of chemistry's cells in place, with the same draws.
-- Melting Pot makes a tensor for every reaction of every cell in every frame.

local random = require 'system.random'
local tensor = require 'system.tensor'

return function()
  local Reactant = require 'components'.Reactant

  function Reactant:_priorityRespectingShuffle()
    if not self._bands then
      self._order, self._bands = tensor.Int64Tensor(self._reactionIndices), {}
      local first = 1
      for priority, size in ipairs(self._algebra.numReactionsPerPriority) do
        self._bands[priority] = self._order:narrow(1, first, size)
        first = first + size
      end
    end
    for i = 1, #self._bands do self._bands[i]:shuffle(random) end
  end

  local tryReact = Reactant._tryReact
  function Reactant:_tryReact()
    -- A tensor with one value would give a number, and not a list.
    if self._order and self._numReactions > 1 then self._reactionIndices = self._order:val() end
    tryReact(self)
  end
end
