-- Takes the next generation, or nothing to go on with an erase. Replies {done, entries, bytes}: what it deleted.

if ARGV[OWN] then
  -- A full Redis lets a script write once it has deleted something.
  call('DEL', KEYS[1])
  call('SET', KEYS[1], ARGV[OWN])
  size_of('SCARD', retired)
  call('SADD', retired, generation)
  call('PEXPIRE', retired, math.max(call('PTTL', retired), call('PTTL', keys.records), ttl))
  generation = ARGV[OWN]
end

local done, entries, size = sweep_retired()
return { generation, { done and 1 or 0, entries, size } }
