-- Takes the generation that the reader is in, a feed and a position. Replies {position, more, id, vector, ...}.

local PAGE = 128
local reply = { ARGV[OWN + 2], 0 }
local listed = ARGV[OWN] == generation
  and try('ZRANGEBYSCORE', keys.feed .. ARGV[OWN + 1], '(' .. ARGV[OWN + 2], 2 ^ 53, 'WITHSCORES', 'LIMIT', 0, PAGE)
  or {}
for i = 1, #listed, 2 do
  local vector = try('GET', keys.vector .. listed[i])
  if type(vector) == 'string' then
    reply[#reply + 1] = listed[i]
    reply[#reply + 1] = vector
  end
  reply[1], reply[2] = ('%d'):format(math.ceil(listed[i + 1])), i == 2 * PAGE - 1 and 1 or 0
end
return reply
