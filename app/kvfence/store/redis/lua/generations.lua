-- The start of every script: its arguments, the tenant's keys, and deleting a whole generation.
-- KEYS[1] is the generation's key. Every other key is derived from it, and shares its hash tag.
-- Times are the gateway's, in milliseconds.
--
-- A script runs only in the generation that the gateway names, since only the gateway can tell a newer one from an
-- older or forged one. If Redis holds another, the script does nothing, and replies with that one as a string. The
-- gateway then adopts it, or calls again with it appended to its own, to have it replaced.

local generation = ARGV[1]:sub(1, 32)
local now = ARGV[2] + 0
local ttl_text, eviction, max_entries, max_bytes = ARGV[3]:match('^(%d+) (%l+) (%d+) (%d+)$')
local ttl = ttl_text + 0
max_entries, max_bytes = max_entries + 0, max_bytes + 0
local OWN = 4 -- where a script's own arguments start
local BATCH = 256 -- entries that one step of upkeep may touch

local call, try = redis.call, redis.pcall
local root = KEYS[1]:sub(1, -#'generation' - 1)

-- A full Redis lets a script write once it has deleted something, even a key that is not there. That keeps limits,
-- leases and erases working, and share.lua keeps the entries from growing meanwhile.
local probe = try('SET', KEYS[1] .. ':absent', '', 'XX')
local out_of_memory = probe and probe.err and probe.err:find('OOM') ~= nil
if out_of_memory then call('DEL', KEYS[1] .. ':absent') end

local function keys_of(generation)
  local at = root .. generation
  return {
    entry = at .. ':e:', records = at .. ':records', rank = at .. ':rank', due = at .. ':due', state = at .. ':state',
    vector = at .. ':n:', feed = at .. ':feed:',
  }
end

-- A key of the wrong type is deleted, and so counts as empty.
local function size_of(command, key)
  local size = try(command, key)
  if type(size) == 'number' then return size end
  if not size.err:find('WRONGTYPE') then error(size) end
  call('UNLINK', key)
  return 0
end

-- `written` and `due` are times; `born` and `used` are ticks of the tenant's own counter. `tags` are those by which
-- an erase can name the entry.
-- Returns nil if the record is absent or malformed.
local function parse_record(text)
  if not text or #text > 250 then return nil end
  local size, written, due, born, used, hits, feed, tags =
    text:match('^(%d+) (%d+) (%d+) (%d+) (%d+) (%d+) ?(%w*);?([%x,]*)$')
  return size and {
    size = size + 0, written = written + 0, due = due + 0, born = born + 0, used = used + 0, hits = hits + 0,
    feed = feed ~= '' and feed or nil, tags = tags ~= '' and tags or nil,
  }
end

local function drop_vector(keys, id, record)
  if not (record and record.feed) then return end
  call('UNLINK', keys.vector .. id)
  try('ZREM', keys.feed .. record.feed, id)
end

-- Deletes a batch of the entries that any index names. Returns whether none are left, and the live ones deleted.
local function sweep(keys)
  call('UNLINK', keys.state)
  local ranked, due, recorded = size_of('ZCARD', keys.rank), size_of('ZCARD', keys.due), size_of('HLEN', keys.records)
  local ids = recorded > 0 and call('HRANDFIELD', keys.records, BATCH)
    or call('ZRANGE', ranked >= due and keys.rank or keys.due, 0, BATCH - 1)
  if #ids == 0 then return true, 0, 0 end
  local entries, bytes = 0, 0
  for i, text in ipairs(call('HMGET', keys.records, unpack(ids))) do
    local record = parse_record(text)
    drop_vector(keys, ids[i], record)
    if call('UNLINK', keys.entry .. ids[i]) == 1 and record and record.due > now then
      entries, bytes = entries + 1, bytes + record.size
    end
  end
  call('HDEL', keys.records, unpack(ids))
  call('ZREM', keys.rank, unpack(ids))
  call('ZREM', keys.due, unpack(ids))
  return call('EXISTS', keys.records, keys.rank, keys.due) == 0, entries, bytes
end

local function sweep_retired()
  local retired = root .. 'retired'
  if size_of('SCARD', retired) == 0 then return true, 0, 0 end
  local former = call('SRANDMEMBER', retired)
  local done, entries, bytes = sweep(keys_of(former))
  if done then call('SREM', retired, former) end
  return call('EXISTS', retired) == 0, entries, bytes
end

local stored_generation = try('GET', KEYS[1])
if stored_generation ~= generation then
  local former, retired = stored_generation, root .. 'retired'
  local is_valid = type(former) == 'string' and #former == #generation and not former:find('[^0-9a-f]')
  if is_valid and former ~= ARGV[1]:sub(33) then return former end
  call('SET', KEYS[1], generation)
  if is_valid then
    size_of('SCARD', retired)
    call('SADD', retired, former)
    call('PEXPIRE', retired, math.max(call('PTTL', retired), call('PTTL', keys_of(former).records), ttl))
    -- An erase goes through even if the user may not publish.
    try('PUBLISH', 'kvf:1:generations', root:match('{(.*)}') .. ' ' .. generation)
  end
end
