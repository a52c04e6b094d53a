-- Takes a claim (or an empty string), then ids. Replies with the admission, then a value or nil for each id.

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
local reply, missed = { '' }, #ARGV == OWN
for i = OWN + 1, #ARGV do
  reply[#reply + 1] = look_up(ARGV[i])
  missed = missed or not reply[#reply]
end
close()
if ARGV[OWN] ~= '' then reply[1] = admit(ARGV[OWN], missed) end
return reply
