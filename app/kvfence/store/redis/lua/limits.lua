-- Limits and leases, as in store/local_limits.py. They are outside the generation, so that an erase resets no limit.

local WINDOW, LEASE = 60, 15000
-- Redis is slow to turn a number into an argument, so the present second is kept as text too.
local second, this_second = math.floor(now / 1000), ARGV[2]:sub(1, -4)
local slots = root .. 'slots'

-- A window is a hash of amounts by second, with their sum as of the second `at`. It is added up anew once a second.
local function window(name)
  local key = root .. name
  local state = try('HMGET', key, 'at', 'sum')
  if state.err then call('UNLINK', key) end
  local used = tonumber(state[2])
  if used and state[1] == this_second then return { key = key, used = used } end
  used = 0
  local fields = call('HGETALL', key)
  for i = 1, #fields, 2 do
    local at, amount = tonumber(fields[i]), tonumber(fields[i + 1]:match('^%d+$') or '')
    if at and amount and at > second - WINDOW then used = used + amount else call('HDEL', key, fields[i]) end
  end
  if used > 0 then call('HSET', key, 'at', this_second, 'sum', used) end
  return { key = key, used = used }
end

-- A refund is capped at what that second holds, so a second that has left the window refunds nothing.
local function add(counts, at, amount)
  if amount < 0 then amount = math.max(amount, -(tonumber(call('HGET', counts.key, at)) or 0)) end
  if amount == 0 then return end
  counts.used = counts.used + amount
  local is_first_in_second = call('HINCRBY', counts.key, at, amount) == amount
  call('HSET', counts.key, 'at', this_second, 'sum', counts.used)
  if is_first_in_second then call('EXPIRE', counts.key, WINDOW) end
end

local function seconds_until(counts, most)
  local left = counts.used
  for at = second - WINDOW + 1, second do
    left = left - (tonumber(call('HGET', counts.key, at)) or 0)
    if left <= most then return at + WINDOW - second end
  end
  return WINDOW
end

local function is_full(most)
  if size_of('ZCARD', slots) < most then return false end
  call('ZREMRANGEBYSCORE', slots, '-inf', now)
  return call('ZCARD', slots) >= most
end

-- A month's count only rises. `floor` is what the gateway knows to have been used, even if Redis has lost it.
local function month_used(month, floor, amount)
  local key = root .. 'month:' .. month
  local text = try('GET', key)
  local held = type(text) == 'string' and #text < 16 and tonumber(text:match('^%d+$') or '') or 0
  local used = math.max(held, floor) + amount
  if used > held then call('SET', key, ('%.0f'):format(used), 'EX', 32 * 86400) end
  return used
end

-- The tokens of the month that requests in flight have reserved. `holds` has each request's expiry, and `held` has
-- its tokens, with their sum under '+'.
local holds, held = root .. 'holds', root .. 'held'

local function held_by(field)
  local text = try('HGET', held, field)
  if type(text) == 'table' then call('UNLINK', held) end
  return type(text) == 'string' and #text < 16 and tonumber(text:match('^%d+$') or '') or 0
end

local function add_to_held(amount)
  call('HSET', held, '+', ('%.0f'):format(math.max(held_by('+') + amount, 0)))
end

local function release_hold(id)
  if try('ZREM', holds, id) ~= 1 then return end
  local amount = held_by(id)
  if call('HDEL', held, id) == 1 then add_to_held(-amount) end
end

local function total_held()
  if size_of('ZCARD', holds) == 0 then
    call('UNLINK', held)
    return 0
  end
  for _, id in ipairs(call('ZRANGEBYSCORE', holds, '-inf', now, 'LIMIT', 0, BATCH)) do release_hold(id) end
  return held_by('+')
end

local function keep_holds()
  call('PEXPIRE', holds, LEASE)
  call('PEXPIRE', held, LEASE)
end

local function hold(id, amount)
  add_to_held(amount - held_by(id))
  call('HSET', held, id, amount)
  call('ZADD', holds, now + LEASE, id)
  keep_holds()
end

local function holder_of(lease)
  local holder = lease ~= '' and try('GET', root .. 'lease:' .. lease)
  return type(holder) == 'string' and holder or nil
end

local function decide(request, missed, requests, tokens)
  if request.counts and requests and requests.used >= request.rpm then
    return 'requests', seconds_until(requests, request.rpm - 1)
  end
  if request.reserve == 'never' or (request.reserve == 'on_miss' and not missed) then return 'counted', 0 end
  request.holder = holder_of(request.lease)
  if request.holder and (request.waits_for == '*' or request.waits_for == request.holder) then return 'wait', 0 end
  if request.monthly > 0 and request.month_used + total_held() + request.needs > request.monthly then
    return 'month', 1
  end
  if tokens and tokens.used + request.tokens > request.tpm then
    return 'tokens', seconds_until(tokens, request.tpm - request.tokens)
  end
  if request.slots > 0 and is_full(request.slots) then return 'concurrency', 1 end
  return 'reserved', 0
end

-- Takes a limit request as one string.
-- Returns {decision, second, requests used, tokens used, seconds to retry after, holder, tokens used this month}.
local function admit(text, missed)
  local id, counts, reserve, amount, lease, waits_for, rpm, tpm, most, month, monthly, floor, needs, to_hold =
    text:match('^(%S+) (%d) (%S+) (%d+) (%S*) (%S*) (%d+) (%d+) (%d+) (%S+) (%d+) (%d+) (%d+) (%d+)$')
  local request = {
    counts = counts == '1', reserve = reserve, tokens = amount + 0, lease = lease, waits_for = waits_for,
    rpm = rpm + 0, tpm = tpm + 0, slots = most + 0, monthly = monthly + 0, needs = needs + 0,
    month_used = monthly ~= '0' and month_used(month, floor + 0, 0) or 0,
  }
  local requests, tokens = request.rpm > 0 and window('requests'), request.tpm > 0 and window('tokens')
  local decision, retry = decide(request, missed, requests, tokens)
  if request.counts and requests and retry == 0 then add(requests, this_second, 1) end
  if decision == 'reserved' then
    if tokens then add(tokens, this_second, request.tokens) end
    if to_hold ~= '0' then hold(id, to_hold) end
    if request.slots > 0 then
      call('ZADD', slots, now + LEASE, id)
      call('PEXPIRE', slots, LEASE)
    end
    if lease ~= '' and not request.holder then call('SET', root .. 'lease:' .. lease, id, 'PX', LEASE) end
  end
  local holder = decision == 'wait' and request.holder:match('^[%w_]+$') or ''
  local requests_used, tokens_used = requests and requests.used or 0, tokens and tokens.used or 0
  return { decision, second, requests_used, tokens_used, retry, holder, request.month_used }
end

local function settle(text)
  local id, lease, amount, reserved_at, refund_from, month, used =
    text:match('^(%S+) (%S*) (%-?%d+) (%d+) (%d+) (%S+) (%d+)$')
  if used ~= '0' then month_used(month, 0, used + 0) end
  if month ~= '-' then release_hold(id) end
  try('ZREM', slots, id)
  if holder_of(lease) == id then call('DEL', root .. 'lease:' .. lease) end
  if refund_from ~= '0' then add(window('requests'), refund_from, -1) end
  if amount ~= '0' then add(window('tokens'), amount + 0 > 0 and this_second or reserved_at, amount + 0) end
end
