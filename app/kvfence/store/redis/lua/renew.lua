-- Takes a limit request's id and lease. Extends its concurrency slot and its lease, if it still holds them.

local id, lease = ARGV[OWN], ARGV[OWN + 1]
if try('ZADD', slots, 'XX', 'CH', now + LEASE, id) == 1 then call('PEXPIRE', slots, LEASE) end
if holder_of(lease) == id then call('PEXPIRE', root .. 'lease:' .. lease, LEASE) end
return {}
