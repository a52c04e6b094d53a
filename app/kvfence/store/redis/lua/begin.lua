-- Takes a limit request (or an empty string), tags with commas between, the most bytes to send, then ids.
-- Replies with the admission, the tags' `times_of`, then for each id nil, or its value, or its
-- value's size if the values are too large.
-- Only a value that is sent counts as used.

local records = {}

local function size_of_entry(id)
  local record = count > 0 and not damaged and record_of(id)
  if not record or not survives_lowered_ttl(id, record) then return nil end
  local size = try('STRLEN', keys.entry .. id)
  if type(size) ~= 'number' or (size == 0 and call('EXISTS', keys.entry .. id) == 0) then
    drop(id, record)
    return nil
  end
  records[id] = record
  return size
end

local function use(id)
  local record = records[id]
  if not record then return false end
  tick = tick + 1
  record.used, record.hits = tick, math.min(record.hits + 1, MAX_HITS)
  save_record(id, record)
  return call('GET', keys.entry .. id)
end

open(true)
local reply, missed, total = { '', times_of(ARGV[OWN + 1]) }, #ARGV == OWN + 2, 0
for i = OWN + 3, #ARGV do
  local size = size_of_entry(ARGV[i])
  reply[i - OWN], missed, total = size or false, missed or not size, total + (size or 0)
end
if total <= ARGV[OWN + 2] + 0 then
  for i = OWN + 3, #ARGV do reply[i - OWN] = use(ARGV[i]) end
end
close()
if ARGV[OWN] ~= '' then reply[1] = admit(ARGV[OWN], missed) end
return reply
