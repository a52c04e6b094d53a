-- Takes the generation that the request began in, then each id and its value.
-- Replies {handled, stored, evicted}. It stops at an entry that needs more than one batch of room.

local stored = 0

-- Room is made first, so that the quota holds at every moment and the new entry is never its own victim.
local function write(id, value)
  if max_entries == 0 or #value > max_bytes then return true end
  local former = not damaged and record_of(id)
  if former then drop(id, former) end
  if not make_room(1, #value) then return false end
  call('SET', keys.entry .. id, value, 'PX', ARGV[3])
  count, bytes, tick, stored, due_changed = count + 1, bytes + #value, tick + 1, stored + 1, true
  file(id, { size = #value, written = now, due = now + ttl, born = tick, used = tick, hits = 0 })
  call('ZADD', keys.due, now + ttl, id)
  return true
end

open()
local handled = 0
if ARGV[OWN] == generation then
  for i = OWN + 1, #ARGV, 2 do
    if not write(ARGV[i], ARGV[i + 1]) then break end
    handled = handled + 1
  end
end
close()
return { generation, { handled, stored, evicted } }
