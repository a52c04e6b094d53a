-- How much of Redis's memory the tenant may hold. store/shares.py applies the same rule, and explains it.

local ENTRY_COST, TENANT_COST = 1024, 8192

local function cost_of(entries, size)
  return entries > 0 and TENANT_COST + entries * ENTRY_COST + size + math.floor(size / 4) or 0
end

-- Returns maxmemory and what counts against it, or false if Redis does not tell a script. Reading them here leaves no
-- time for another gateway's write to come between.
local function memory()
  local info = try('INFO', 'memory')
  if type(info) ~= 'string' then return false end
  local function field(name)
    local _, last = info:find('\n' .. name .. ':', 1, true)
    return last and tonumber(info:match('^%d+', last + 1)) or false
  end
  return field('maxmemory'), (field('used_memory') or 0) - (field('mem_not_counted_for_evict') or 0)
end

-- Takes the gateway's view of the memory and the share that it has computed from that, as one string. Returns the most
-- that the tenant may hold, the maxmemory that was read here, and whether Redis is full. The first is nil if the share
-- was computed for another maxmemory.
--
-- INFO is dear, and is skipped while the tenant holds less than `safe_below`: the write then stays within its even
-- share, which always fits. That is 'any' for a Redis with no maxmemory.
local function allowance(share, held)
  local assumed, estimate, capacity, even, lending_limit, safe_below =
    share:match('^(%d+) (%d+) (%d+) (%d+) (%d+) (%w+)$')
  if not out_of_memory and (safe_below == 'any' or held < safe_below + 0) then return math.huge, false, false end
  local maxmemory, used = memory()
  if not maxmemory then
    used = out_of_memory and math.huge or estimate + 0
  elseif maxmemory ~= assumed + 0 then
    return nil, maxmemory, out_of_memory
  end
  if assumed == '0' then return out_of_memory and held or math.huge, maxmemory, out_of_memory end
  local fair = math.max(even + 0, held + lending_limit - used)
  return math.min(fair, held + math.max(capacity - used, 0)), maxmemory, used > capacity + 0
end
