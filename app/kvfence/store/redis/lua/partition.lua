-- The present generation's entries, and their bookkeeping. A script calls open(), does its work, and calls close().
--
-- Inconsistent bookkeeping counts as damaged. The state key is then deleted, so that later calls see the damage too,
-- delete the entries and start afresh.

local MAX_HITS = 2 ^ 13 - 1
local keys = keys_of(generation)

local count, bytes, tick = 0, 0, 0
-- The scan that applies a changed policy to stored entries: its cursor ('-' if idle), and the lowered TTL for entries
-- written up to `cut_tick`. That TTL applies until the scan ends, even if the policy raises the TTL meanwhile.
local cursor, cut_ttl, cut_tick = '-', 0, 0
local damaged, state_changed, due_changed = false, false, false
local evicted = 0

local function record_of(id)
  local text = call('HGET', keys.records, id)
  local record = parse_record(text)
  if text and not record then damaged = true end
  return record
end

local function save_record(id, record)
  local text = ('%d %d %d %d %d %d'):format(
    record.size, record.written, record.due, record.born, record.used, record.hits)
  local rank = eviction == 'fifo' and record.born or record.used
  if eviction == 'lfu' then rank = rank + record.hits * 2 ^ 40 end
  if record.feed then text = text .. ' ' .. record.feed end
  call('HSET', keys.records, id, record.tags and text .. ';' .. record.tags or text)
  call('ZADD', keys.rank, rank, id)
  state_changed = true
end

local function drop(id, record)
  if not record then
    damaged = true
    return
  end
  call('UNLINK', keys.entry .. id)
  drop_vector(keys, id, record)
  call('HDEL', keys.records, id)
  call('ZREM', keys.rank, id)
  call('ZREM', keys.due, id)
  count, state_changed, due_changed = count - 1, true, true
  bytes = count == 0 and 0 or bytes - record.size
end

-- Applies a lowered TTL, and drops the entry if its time is up. Returns whether it lives.
local function survives_lowered_ttl(id, record)
  if record.born <= cut_tick and record.written + cut_ttl < record.due then
    record.due, due_changed = record.written + cut_ttl, true
    call('ZADD', keys.due, record.due, id)
    call('PEXPIRE', keys.entry .. id, math.min(record.due - now, cut_ttl))
    if record.feed then
      call('PEXPIRE', keys.vector .. id, math.min(record.due - now, cut_ttl))
      call('PEXPIRE', keys.feed .. record.feed, cut_ttl)
    end
  end
  if record.due <= now then drop(id, record) end
  return record.due > now
end

local function load_state()
  count = size_of('HLEN', keys.records)
  damaged = size_of('ZCARD', keys.rank) ~= count or size_of('ZCARD', keys.due) ~= count
  if damaged or count == 0 then return end
  local text = try('GET', keys.state)
  if type(text) ~= 'string' or #text > 120 then text = '' end
  local fields = { text:match('^(%d+) (%d+) (%d+) (%l+) (%S+) (%d+) (%d+)$') }
  damaged = #fields == 0
  if damaged then return end
  bytes, tick, cursor, cut_ttl, cut_tick = fields[1] + 0, fields[2] + 0, fields[5], fields[6] + 0, fields[7] + 0
  local former_ttl, former_eviction = fields[3] + 0, fields[4]
  if ttl < former_ttl then cut_ttl, cut_tick = cut_tick > 0 and math.min(cut_ttl, ttl) or ttl, tick end
  if ttl < former_ttl or eviction ~= former_eviction then cursor = '0' end
  state_changed = ttl ~= former_ttl or cursor ~= '-'
end

local function apply_policy()
  local page = try('HSCAN', keys.records, cursor, 'COUNT', BATCH)
  damaged = page.err ~= nil
  if damaged then return end
  for i = 1, #page[2], 2 do
    local id = page[2][i]
    local record = record_of(id)
    if record and survives_lowered_ttl(id, record) then save_record(id, record) end
  end
  cursor = page[1]
  if cursor == '0' then cursor, cut_ttl, cut_tick = '-', 0, 0 end
end

-- Returns whether no expired entry is left.
local function prune()
  local ids = call('ZRANGEBYSCORE', keys.due, '-inf', ARGV[2], 'LIMIT', 0, BATCH)
  for _, id in ipairs(ids) do drop(id, record_of(id)) end
  return #ids < BATCH
end

-- Returns whether this many more entries and bytes now fit. Evicts nothing while expired entries may remain.
local pruned = true
local function make_room(entries, size, max_cost)
  while count + entries > max_entries or bytes + size > max_bytes
    or cost_of(count + entries, bytes + size) > max_cost do
    if damaged or not pruned or evicted >= BATCH then return false end
    local id = call('ZRANGE', keys.rank, 0, 0)[1]
    drop(id, id and record_of(id))
    if not damaged then evicted = evicted + 1 end
  end
  return not damaged
end

-- Does one batch of each kind of upkeep, and returns whether none is left. A lookup checks the expiry of what it
-- reads, so it needs no pruning while the tenant is within its quota.
local function open(is_lookup)
  load_state()
  if damaged then
    count, bytes, tick, cursor, cut_ttl, cut_tick = 0, 0, 0, '-', 0, 0
    damaged = not sweep(keys)
  end
  if count == 0 then return not damaged end
  if cursor ~= '-' then apply_policy() end
  if is_lookup and count <= max_entries and bytes <= max_bytes then return false end
  pruned = prune()
  -- Ranks mix two eviction orders until the scan ends, so a lowered quota waits for the scan. A write does not.
  return cursor == '-' and pruned and make_room(0, 0, math.huge)
end

local function close()
  if damaged or (count == 0 and state_changed) then
    call('UNLINK', keys.state)
    return
  end
  if state_changed then
    local text = ('%d %d %d %s %s %d %d'):format(bytes, tick, ttl, eviction, cursor, cut_ttl, cut_tick)
    call('SET', keys.state, text, 'KEEPTTL')
  end
  if due_changed then
    local newest = tonumber(call('ZRANGE', keys.due, '-1', '-1', 'WITHSCORES')[2]) or now
    -- A tampered score must not keep these keys for ever. During a scan, genuine scores can lie beyond the TTL.
    local life = math.min(newest - now, cursor == '-' and ttl or 2 ^ 42)
    life = ('%d'):format(math.max(life, 1))
    for _, key in ipairs({ keys.records, keys.rank, keys.due, keys.state }) do call('PEXPIRE', key, life) end
  end
end
