-- The times of the tenant's erases, by tag. They are outside the generation. The tag `*` is the whole tenant, `@`
-- is the latest of any user, `+` is the latest of them all, and any other is a MAC of a user or a request.

local erasures = root .. 'erased'

-- Takes tags with commas between. Returns the time of each, or 0; or a single 0 if the tenant has no erase.
local function times_of(tags)
  if call('EXISTS', erasures) == 0 then return { 0 } end
  local list = {}
  for tag in tags:gmatch('[^,]+') do list[#list + 1] = tag end
  local scores = try('ZMSCORE', erasures, unpack(list))
  for i = 1, #list do list[i] = math.floor(math.max(math.min(tonumber(scores[i]) or 0, 2 ^ 48), 0)) end
  return list
end

local function last_erase_of(tags)
  return math.max(unpack(times_of('*,' .. tags)))
end
