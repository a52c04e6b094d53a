-- Takes ids. Replies with a value or nil for each.

local function look_up(id)
  local record = count > 0 and not damaged and record_of(id)
  if not record or not outlives_cut(id, record) then return false end
  local value = try('GET', keys.entry .. id)
  if type(value) ~= 'string' then
    drop(id, record)
    return false
  end
  tick = tick + 1
  record.used, record.hits = tick, math.min(record.hits + 1, MAX_HITS)
  file(id, record)
  return value
end

open()
local values = {}
for i = OWN, #ARGV do values[#values + 1] = look_up(ARGV[i]) end
close()
return { generation, values }
