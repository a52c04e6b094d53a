-- Takes the generation that the request began in, its origin, a feed and a vector record, a settlement, the tenant's
-- share, then the id and value of each entry. The origin, feed, record and settlement may be empty strings.
-- Replies {handled, stored, evicted, grown, maxmemory, full}; maxmemory is nil unless it was read. It stops at an entry
-- that needs over a batch of evictions, and handles none if the share is out of date.

local stored = 0
local known_erase, tags = ARGV[OWN + 1]:match('^(%d+) (.+)$')
local feed, vector = ARGV[OWN + 2] ~= '' and ARGV[OWN + 2] or nil, ARGV[OWN + 3]

-- Positions follow the clock, so that they keep rising even after a feed has emptied.
local function add_to_feed(id)
  local key = keys.feed .. feed
  local last = size_of('ZCARD', key) > 0 and tonumber(call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]) or 0
  call('SET', keys.vector .. id, vector, 'PX', ttl_text)
  call('ZADD', key, ('%.0f'):format(math.max(now * 1000, math.min(last + 1, 2 ^ 53))), id)
  call('PEXPIRE', key, ttl_text)
end

-- Evicts first, so that the quota always holds and the new entry is never the one evicted.
local function write(id, value, max_cost)
  local size = #value + #vector
  if max_entries == 0 or size > max_bytes or cost_of(1, size) > max_cost then return true end
  local former = not damaged and record_of(id)
  if former then drop(id, former) end
  if not make_room(1, size, max_cost) then return false end
  call('SET', keys.entry .. id, value, 'PX', ttl_text)
  count, bytes, tick, stored, due_changed = count + 1, bytes + size, tick + 1, stored + 1, true
  save_record(id, {
    size = size, written = now, due = now + ttl, born = tick, used = tick, hits = 0, feed = feed, tags = tags,
  })
  call('ZADD', keys.due, now + ttl, id)
  if feed then add_to_feed(id) end
  return true
end

open()
local handled, given = 0, (#ARGV - OWN - 5) / 2
local held, max_cost, maxmemory, full = cost_of(count, bytes), nil, false, false
if tags and last_erase_of(tags) > known_erase + 0 then
  handled = given
elseif given > 0 and ARGV[OWN] == generation then
  max_cost, maxmemory, full = allowance(ARGV[OWN + 5], held)
  for i = OWN + 6, #ARGV, 2 do
    if not max_cost or not write(ARGV[i], ARGV[i + 1], max_cost) then break end
    handled = handled + 1
  end
end
close()
-- Settle only with the last entry, so that a waiter that finds the lease gone also finds every entry.
if ARGV[OWN + 4] ~= '' and (handled == given or ARGV[OWN] ~= generation) then settle(ARGV[OWN + 4]) end
return { handled, stored, evicted, cost_of(count, bytes) - held, maxmemory, full and 1 or 0 }
