-- Takes a limit request's id and lease, then each account's key id. Extends its slots, its lease and its holds on the
-- month, if it still has them.

local id, lease = ARGV[OWN], ARGV[OWN + 1]
for i = OWN + 2, #ARGV do
  local at = root_of(ARGV[i])
  if try('ZADD', at .. 'slots', 'XX', 'CH', now + LEASE, id) == 1 then call('PEXPIRE', at .. 'slots', LEASE) end
  for _, budget in ipairs({ at, at .. 'cost:' }) do
    if try('ZADD', budget .. 'holds', 'XX', 'CH', now + LEASE, id) == 1 then keep_holds(budget) end
  end
end
if holder_of(lease) == id then call('PEXPIRE', root .. 'lease:' .. lease, LEASE) end
return {}
