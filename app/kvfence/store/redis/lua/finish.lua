-- Takes the generation that the request began in, a feed and a note (or two empty strings), a settlement (or an
-- empty string), the number of entries still to write, then the id and value of each of the next few.
-- Replies {handled, stored, evicted}. It stops at an entry that needs more than one batch of room.

local stored = 0
local feed, note = ARGV[OWN + 1] ~= '' and ARGV[OWN + 1] or nil, ARGV[OWN + 2]

-- Positions follow the clock, so that they keep rising even after a feed has emptied.
local function announce(id)
  local key = keys.feed .. feed
  local last = size_of('ZCARD', key) > 0 and tonumber(call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]) or 0
  call('SET', keys.note .. id, note, 'PX', ARGV[3])
  call('ZADD', key, ('%.0f'):format(math.max(now * 1000, math.min(last + 1, 2 ^ 53))), id)
  call('PEXPIRE', key, ARGV[3])
end

-- Room is made first, so that the quota holds at every moment and the new entry is never its own victim.
local function write(id, value)
  local size = #value + #note
  if max_entries == 0 or size > max_bytes then return true end
  local former = not damaged and record_of(id)
  if former then drop(id, former) end
  if not make_room(1, size) then return false end
  call('SET', keys.entry .. id, value, 'PX', ARGV[3])
  count, bytes, tick, stored, due_changed = count + 1, bytes + size, tick + 1, stored + 1, true
  file(id, { size = size, written = now, due = now + ttl, born = tick, used = tick, hits = 0, feed = feed })
  call('ZADD', keys.due, now + ttl, id)
  if feed then announce(id) end
  return true
end

open()
local handled = 0
if ARGV[OWN] == generation then
  for i = OWN + 5, #ARGV, 2 do
    if not write(ARGV[i], ARGV[i + 1]) then break end
    handled = handled + 1
  end
end
close()
-- With the last of the entries, so that a waiter who finds the lease gone finds them all.
if ARGV[OWN + 3] ~= '' and (handled == ARGV[OWN + 4] + 0 or ARGV[OWN] ~= generation) then settle(ARGV[OWN + 3]) end
return { handled, stored, evicted }
