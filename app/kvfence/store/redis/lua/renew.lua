-- Takes a claim's id and its lease, and keeps whatever it still holds from lapsing.

local id, lease = ARGV[OWN], ARGV[OWN + 1]
if try('ZADD', slots, 'XX', 'CH', now + LEASE, id) == 1 then call('PEXPIRE', slots, LEASE) end
if holder_of(lease) == id then call('PEXPIRE', root .. 'lease:' .. lease, LEASE) end
return {}
