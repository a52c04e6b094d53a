-- Takes names and amounts, and adds them to the tenant's counts. Replies with all names and totals.

local key = root .. 'tally'
size_of('HLEN', key)
for i = OWN, #ARGV, 2 do try('HINCRBY', key, ARGV[i], ARGV[i + 1]) end
-- Counts arrive up to a second late, and must not outlast the tenant's entries.
if #ARGV >= OWN then call('PEXPIRE', key, math.max(ttl - 1000, 1)) end
return call('HGETALL', key)
